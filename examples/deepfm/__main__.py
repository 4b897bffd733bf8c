"""Train DeepFM with several processes. Run it again with the same --checkpoint-dir to resume.

The mode and the number of trainers may differ from run to run. With --save-every it also saves in
mid-epoch. In sync mode, a run that is killed and resumed then ends with the same weights.

python -m examples.deepfm train.txt          # Criteo's rows, with tabs or as CSV, gzipped or not
python -m examples.deepfm movietweetings/    # a folder with ratings.dat and movies.dat
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import paramserver as ps

from .data import BadData, read
from .training import evaluate, train_epoch


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the most to read")
    parser.add_argument("--mode", choices=["sync", "half-async", "async"], default="sync")
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--servers", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=256, help="for each trainer")
    parser.add_argument("--layers", type=int, nargs="+", default=[64, 64])
    parser.add_argument("--checkpoint-dir")
    parser.add_argument("--save-every", type=int, metavar="STEPS", help="needs --checkpoint-dir")
    options = parser.parse_args()
    if options.save_every is not None and (options.save_every < 1 or not options.checkpoint_dir):
        parser.error("--save-every takes 1 or more steps, and needs --checkpoint-dir")
    try:
        training, test = read(options.data, options.rows)
    except BadData as error:
        parser.exit(1, f"error: {error}\n")

    with (
        ps.local(servers=options.servers, checkpoint_dir=options.checkpoint_dir) as client,
        ProcessPoolExecutor(options.trainers, multiprocessing.get_context("spawn")) as pool,
    ):
        first, done = resume(client)
        if (first, done) != (1, 0):
            place = f"in epoch {first}, at example {done}" if done else f"after epoch {first - 1}"
            print(f"resumed {place}: test AUC {evaluate(client, test, options):.4f}")
        for epoch in range(first, options.epochs + 1):
            task = training, epoch, done if epoch == first else 0, options
            jobs = [pool.submit(train_epoch, client.url, n, *task) for n in range(options.trainers)]
            for job in jobs:
                job.result()
            print(f"epoch {epoch}: test AUC {evaluate(client, test, options):.4f}")
            if options.checkpoint_dir:
                client.save_checkpoint(f"epoch-{epoch}", meta={"epochs": epoch})


def resume(client: ps.Client) -> tuple[int, int]:
    """Load the latest checkpoint. Gives the epoch to go on with, and its examples that are done."""
    if not (saved := client.checkpoints()):
        return 1, 0
    meta = client.load_checkpoint(saved[-1]["name"])
    if "workers" in meta:
        return meta["workers"]["0"]["epoch"], meta["workers"]["0"]["done"]
    return meta["epochs"] + 1, 0


if __name__ == "__main__":
    main()
