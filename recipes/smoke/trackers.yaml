# All three trackers, on this machine alone. They need the extras mlflow, wandb and tensorboard.
_base_: smoke/full

loggers:
  mlflow: {tracking_uri: "sqlite:///outputs/mlflow.db"}
  wandb: {project: demo, mode: offline}
  tensorboard: {every: 2}
