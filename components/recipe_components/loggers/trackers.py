"""MLflow, Weights & Biases and TensorBoard: their options. `recipe_components.tracking` calls their libraries."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from recipe_components.loggers.tracker import Tracker, default_name
from recipe_engine import OptionError, Recipe
from recipe_engine.files import with_home

Name = Annotated[str, Field(min_length=1)]


class MLflow(Tracker):
    """Track the run in MLflow.

    Args:
        tracking_uri: A server's URL, or a database's. By default `MLFLOW_TRACKING_URI`, or else `sqlite:///mlflow.db`.
        experiment_name: It is made if it is not there. By default `MLFLOW_EXPERIMENT_NAME`, or else `recipe-run`.
        run_name: By default, that of the run's folder.
        tags: Tags for the run.
        every: Steps between training metrics. The last step and every validation are always sent.
    """

    extra, modules, client = "mlflow", ("mlflow", "sqlalchemy", "alembic"), "mlflow_client:MLflowClient"
    remedy = "Check its tracking_uri and experiment_name, or remove the logger."

    def __init__(
        self,
        recipe: Recipe,
        output_dir: Path,
        tracking_uri: Name | None = None,
        experiment_name: Name | None = None,
        run_name: Name | None = None,
        tags: dict[str, str] | None = None,
        every: PositiveInt = 1,
    ) -> None:
        tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        options = {
            "tracking_uri": tracking_uri or "sqlite:///mlflow.db",
            "experiment_name": experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "recipe-run",
            "run_name": run_name or default_name(output_dir),
            "tags": tags or {},
        }
        environment = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            # Its own retries take minutes, in which nobody would be told.
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
            "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
            "MLFLOW_HTTP_REQUEST_TIMEOUT": os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT", "20"),
            "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
        }
        super().__init__(recipe, output_dir, every, (tracking_uri, experiment_name), options, environment)

    @classmethod
    def check_options(cls, options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from super().check_options(options, recipe)
        if not re.match(r"[a-z][\w+.-]*://|databricks", options.get("tracking_uri") or "databricks"):
            yield OptionError("tracking_uri", "must be a URL, such as http://localhost:5000 or sqlite:///mlflow.db.")


class WandB(Tracker):
    """Track the run in Weights & Biases, with an alert when it starts, resumes or fails.

    Args:
        project: By default `WANDB_PROJECT`, or else `recipe-run`.
        entity: The team or user. By default, that of the login.
        name: By default, that of the run's folder.
        group: A name that related runs share.
        tags: Tags for the run.
        mode: `offline` only writes `wandb/` in the run's folder. By default `WANDB_MODE`, or else `online` if somebody
            is logged in.
        every: Steps between training metrics. The last step and every validation are always sent.
    """

    extra, modules, client = "wandb", ("wandb", "PIL"), "wandb_client:WandBClient"
    remedy = "To train without its server, set its mode to offline."
    consolation = "The run's own logs are whole, and `wandb sync` sends whatever is in its wandb/."

    def __init__(
        self,
        recipe: Recipe,
        output_dir: Path,
        project: Annotated[str, Field(min_length=1, max_length=128)] | None = None,
        entity: Name | None = None,
        name: Name | None = None,
        group: Name | None = None,
        tags: list[Annotated[str, Field(min_length=1, max_length=64)]] | None = None,
        mode: Literal["online", "offline"] | None = None,
        every: PositiveInt = 1,
    ) -> None:
        options = {
            "folder": output_dir,
            "project": project or os.environ.get("WANDB_PROJECT") or "recipe-run",
            "entity": entity,
            "name": name or default_name(output_dir),
            "group": group,
            "tags": tags,
        }
        # Tables wait for their upload in the data folder, so an offline run is whole only with that.
        own = dict.fromkeys(("WANDB_DATA_DIR", "WANDB_CACHE_DIR"), str(output_dir / "wandb"))
        environment = own | {"WANDB_ERROR_REPORTING": "false"} | ({"WANDB_MODE": mode} if mode else {})
        super().__init__(recipe, output_dir, every, (entity, project), options, environment)

    @classmethod
    def check_options(cls, options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from super().check_options(options, recipe)
        if found := re.search(r"[/\\#?%:]", options.get("project") or ""):
            yield OptionError("project", f"may not hold `{found[0]}`. A team's name goes in entity.")


class TensorBoard(Tracker):
    """Write TensorBoard's event files.

    Args:
        log_dir: A folder for this run alone. A relative path starts at the run's folder.
        every: Steps between training metrics. The last step and every validation are always written.
    """

    extra, modules, client = "tensorboard", ("tensorboard", "PIL"), "tensorboard_client:TensorBoardClient"
    remedy = "Give it another log_dir."

    def __init__(
        self, recipe: Recipe, output_dir: Path, log_dir: Path = Path("tensorboard"), every: PositiveInt = 1
    ) -> None:
        super().__init__(recipe, output_dir, every, (log_dir,), {"log_dir": output_dir / with_home(log_dir)}, {})
