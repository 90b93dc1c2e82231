import os

# Set before the trackers load: they must reach no server.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
os.environ |= {"MLFLOW_ALLOW_FILE_STORE": "true", "MPLBACKEND": "agg"}
