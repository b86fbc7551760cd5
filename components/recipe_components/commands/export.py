"""Write a checkpoint as a folder that stock transformers or peft loads, with its tokenizer and chat template.

The model is built as the run's recipe.yaml says, so trust that file as you would any recipe.
"""

from argparse import Namespace
from pathlib import Path

from recipe_engine.cli.arguments import Parser
from recipe_engine.cli.messages import adopt_library_loggers


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's folder, or one of its checkpoints")
    parser.add_argument("--to", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--merge", action="store_true", help="write the whole model with its adapter merged in")
    parser.add_argument("--step", metavar="N", help="a step's number, or `best` (default: the newest)")
    parser.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), help="default: fp32, or an adapter's own")


def execute(arguments: Namespace) -> None:
    from recipe_components.checkpoint import export_checkpoint

    adopt_library_loggers()
    source = export_checkpoint(
        arguments.run, arguments.to, merge=arguments.merge, step=arguments.step, dtype=arguments.dtype
    )
    print(f"{source} is exported to {arguments.to}")
