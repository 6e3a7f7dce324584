groups:
  - name: rewardserve
    rules:
      - alert: RewardServerDown
        expr: up{job="rewardserve"} == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} does not answer." }
      - alert: RewardWorkerLost
        expr: rewardserve_alive == 0
        labels: { severity: page }
        annotations: { summary: "The worker of {{ $labels.backbone }} is dead or stuck. Restart the server." }
      - alert: RewardRequestsFailing
        expr: sum by (type) (rate(rewardserve_errors_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Requests keep failing with {{ $labels.type }}." }
      - alert: RewardQueueNearlyFull
        expr: rewardserve_queued_tokens / rewardserve_queue_tokens > 0.8
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The queue of {{ $labels.backbone }} is {{ $value | humanizePercentage }} full." }
      - alert: RewardItemsNotScoredWhole
        expr: >-
          sum by (model) (rate(rewardserve_items_total{outcome!~"scored|no_answer"}[15m]))
          / sum by (model) (rate(rewardserve_items_total[15m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $value | humanizePercentage }} of the items of {{ $labels.model }} fail or are cut." }
      - alert: RewardScoresClipped
        expr: >-
          sum by (model) (rate(rewardserve_clipped_total[15m]))
          / sum by (model) (rate(rewardserve_items_total[15m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $value | humanizePercentage }} of the scores of {{ $labels.model }} are clipped." }
      - alert: RolloutsNotRecorded
        expr: rate(rewardserve_recorded_total{outcome="dropped"}[5m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} drops rollouts from its record. Is its disk full or slow?" }

  # Each series carries its reward's fingerprint, so a swap begins a new baseline. That is the day's 10th percentile.
  - name: reward-hacking
    rules:
      - record: rewardserve:score:mean
        expr: >-
          (delta(rewardserve_score_sum[10m]) / (delta(rewardserve_score_count[10m]) >= 100)
          unless resets(rewardserve_score_count[10m]) > 0)
          * on (instance, replica, model) group_left (kind, fingerprint)
          (rewardserve_reward_info unless on (instance, replica, model)
          count without (fingerprint) (last_over_time(rewardserve_reward_info[10m])) > 1)
      - record: rewardserve:score:rise
        expr: >-
          (rewardserve:score:mean - quantile_over_time(0.1, rewardserve:score:mean[1d]))
          / on (instance, replica, model) group_left () (rewardserve_score_spread{among="all"} + 1e-9)
      - record: rewardserve:length:mean
        expr: >-
          increase(rewardserve_completion_characters_sum[10m])
          / (increase(rewardserve_completion_characters_count[10m]) >= 100)
      - record: rewardserve:length:growth
        expr: rewardserve:length:mean / quantile_over_time(0.1, rewardserve:length:mean[1d])
      - alert: RewardFavoursLength
        expr: >-
          rewardserve_length_correlation{among="prompt"} > 0.3
          and on (instance, replica, model) rewardserve:length:growth > 1.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: 'Completions grow, and {{ $labels.model }} pays for length (correlation {{ $value | printf "%.2f" }}).'
      - alert: RewardRisesWhileRulesStayFlat
        expr: >-
          rewardserve:score:rise{kind=~"bt|orm|prm|value|verifier|rubric"} > 0.5
          and on (instance, replica)
          max by (instance, replica) (rewardserve:score:rise{kind=~"math|exact|tests|python"}) < 0.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.model }} has risen by {{ $value | printf "%.1f" }} standard deviations, and no rule has.'
