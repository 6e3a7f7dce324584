"""What the command lines of rewardserve and rewardtrain share."""
