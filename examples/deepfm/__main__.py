"""Train DeepFM with several processes. Run it again with the same --checkpoint-dir to resume.

The mode and the number of trainers may differ from run to run.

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
    options = parser.parse_args()
    try:
        training, test = read(options.data, options.rows)
    except BadData as error:
        parser.exit(1, f"error: {error}\n")

    with (
        ps.local(servers=options.servers, checkpoint_dir=options.checkpoint_dir) as client,
        ProcessPoolExecutor(options.trainers, multiprocessing.get_context("spawn")) as pool,
    ):
        saved = client.checkpoints()
        done = client.load_checkpoint(saved[-1]["name"])["epochs"] if saved else 0
        if done:
            print(f"resumed after epoch {done}: test AUC {evaluate(client, test, options):.4f}")
        for epoch in range(done + 1, options.epochs + 1):
            workers = range(options.trainers)
            for job in [
                pool.submit(train_epoch, client.url, n, training, epoch, options) for n in workers
            ]:
                job.result()
            print(f"epoch {epoch}: test AUC {evaluate(client, test, options):.4f}")
            if options.checkpoint_dir:
                client.save_checkpoint(f"epoch-{epoch}", meta={"epochs": epoch})


if __name__ == "__main__":
    main()
