"""Peak memory of the fullest rank, in several layouts of one machine. Further arguments are overrides for all."""

import argparse
import tempfile
from pathlib import Path

from measuring import plan_and_measure, print_table

LAYOUTS = {
    "one process": (1, "{}"),
    "replicated": (2, "{dp_replicate_size: 2}"),
    "FSDP2": (2, "{dp_shard_size: 2, defer_gradient_sync: false}"),
    "FSDP2, gradients held until the last micro-batch": (2, "{dp_shard_size: 2, defer_gradient_sync: true}"),
    "FSDP2 on 4": (4, "{dp_shard_size: 4, defer_gradient_sync: false}"),
    "pipeline": (2, "{pp_size: 2}"),
    "context": (2, "{cp_size: 2}"),
    "tensor": (3, "{tp_size: 3}"),
}
SHORT = ["step_scheduler={max_steps: 3, global_batch_size: 4, local_batch_size: 1}", "validation_dataset=null"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS))
    arguments, overrides = parser.parse_known_args()
    rows, first = [], None
    for name in arguments.layouts:
        ranks, layout = LAYOUTS[name]
        with tempfile.TemporaryDirectory() as folder:
            words = [
                f"output_dir={folder}",
                f"distributed={layout}",
                *SHORT,
                "checkpoint=null",
                "callbacks.export=null",
            ]
            result = plan_and_measure(["llama_full", "--nproc-per-node", ranks, *words, *overrides], Path(folder))
        first = first or result
        rows.append(
            {
                "Layout": name,
                "Ranks": str(ranks),
                **result.memory_columns,
                "/ first": f"{result.peak_gib / first.peak_gib:.2f}",
                "Last loss": f"{result.steps[-1]['loss']:.6f}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
