services:
  rewardserve:
    build:
      args:
        TORCH_INDEX: ""
    environment:
      REWARDSERVE_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
