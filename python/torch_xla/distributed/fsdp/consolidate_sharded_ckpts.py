"""Joins the ranks' sharded checkpoints into one file."""

import argparse
import sys

from torch_xla.distributed.fsdp.state_dict_utils import consolidate_sharded_model_checkpoints


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt_prefix", required=True, help="how the files' paths start")
    parser.add_argument("--ckpt_suffix", default="*.pth", help="a glob pattern for the rest")
    parser.add_argument("--save_path", default="", help="by default, the prefix and _consolidated.pth")
    try:
        _, path = consolidate_sharded_model_checkpoints(**vars(parser.parse_args()))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
