import gzip
import re

import pytest

import paramserver as ps
from paramserver.app.cli.demo.reader import read_ratings
from paramserver.app.cli.failure import Failure

from ..helpers import run, shared

ROWS = [(f"u{n % 3}", f"{n:03}", n / 2, 100 - n) for n in range(10)]
HEADER = "userId,movieId,rating,timestamp\n"


def lines(pattern):
    return "".join(pattern.format(*row) + "\n" for row in ROWS)


CSV = lines("{},{},{},{}")
SPACES = lines("{} {} {} {}")


def scores(*arguments):
    result = run("demo", *arguments)
    assert result.returncode == 0, result.stderr
    last = re.fullmatch(r"test RMSE (\S+) \(baseline (\S+)\)", result.stdout.splitlines()[-1])
    return float(last[1]), float(last[2]), result.stdout


def test_on_two_servers_in_half_precision_with_int8_rows():
    narrow = "--precision", "bfloat16", "--dtype", "int8"
    error, baseline, output = scores("--servers", 2, "--mode", "sync", "--epochs", 6, *narrow)
    assert "stored as int8" in output
    assert error < 0.7 * baseline
    assert "2 servers" in output


def test_generated_data():
    error, baseline, output = scores()
    assert "generated" in output
    assert error < baseline / 2


@pytest.mark.parametrize("mode", ["async", "half-async", "sync", "geo"])
def test_movietweetings(mode):
    error, baseline, _ = scores(shared("data/movietweetings/ratings.dat.gz"), "--mode", mode)
    assert error <= 1.66
    assert baseline == 1.891


FORMS = {
    "u.data": lines("{}\t{}\t{}\t{}").encode(),
    "ratings.dat.gz": gzip.compress(lines("{}::{}::{}::{}").encode()),
    "header.csv": (HEADER + CSV).encode(),
    "windows.csv": (HEADER + CSV + ",,,\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": CSV.replace("\n", "\r").encode(),
    "german.csv": ("Nutzer;Film;Güte;Zeit\n" + lines("{};{};{};{}").replace(".", ",")).encode(
        "cp1252"
    ),
    "quoted.csv": lines('"{}", "{}", "{}", "{}"').encode(),
    "reordered.csv": (",Time,Rating,Item ID,User ID\n" + lines("0,{3},{2},{1},{0}")).encode(),
    "dates.csv": "".join(f"{u},{i},{r},2024-01-{t - 80} 10:00\n" for u, i, r, t in ROWS).encode(),
    "full-width.csv": CSV.replace("u1", "u\uff11", 1).encode(),
    "spaces.txt": SPACES.replace("\n", "\r\n").encode(),
    "aligned.txt": ("user item rating time\n" + lines("  {}   {}\t{:5} {} ")).encode(),
    "spaces-title.txt": ("Our ratings of May 2024\nuser item rating time\n" + SPACES).encode(),
    "title.csv": ("Ratings, all shops, 2024\nExported,2024-05-01\n\n" + HEADER + CSV).encode(),
    "padded-title.csv": ("Ratings,,,\n,,,\nNutzer,Film,Note,Zeit\n" + CSV).encode(),
    "only-title.csv": ("My ratings\n" + CSV).encode(),
    "excel.csv": ("sep=;\r\n" + (HEADER + CSV).replace(",", ";")).encode("utf-8-sig"),
    "excel-bars.csv": ("sep=|\n" + lines("{}|{}|{}|{}")).encode(),
    "float-ids.csv": lines("{},{}.0,{},{}").encode(),
    "comment.csv": ("# exported from the shop\n" + CSV).encode(),
}


@pytest.mark.parametrize("file", FORMS)
def test_files_as_people_have_them(tmp_path, file):
    (tmp_path / file).write_bytes(FORMS[file])
    ratings = read_ratings(tmp_path / file)
    assert ratings.users.tolist() == ps.hash_ids([row[0] for row in ROWS]).tolist()
    assert ratings.items.tolist() == ps.hash_ids([row[1] for row in ROWS]).tolist()
    assert ratings.values.tolist() == [row[2] for row in ROWS]
    assert ratings.split()[1].values.tolist() == [0.5, 0]


def test_a_title_that_ends_in_a_year_is_no_rating(tmp_path):
    (tmp_path / "file").write_text("Ratings of 2024\n" + lines("{3} {1} {2}"))
    assert read_ratings(tmp_path / "file").values.tolist() == [row[2] for row in ROWS]


def test_without_times_the_split_is_seeded(tmp_path):
    (tmp_path / "file").write_text(lines("{},{},{}"))
    first, second = (read_ratings(tmp_path / "file").split()[1].values.tolist() for _ in range(2))
    assert first == second != [4, 4.5]
    assert len(first) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV + "u1,7,N/A,5\n", "line 11: the rating 'N/A'"),
        ("u1,7,N/A,5\n" + CSV, "line 1: the rating 'N/A'"),
        (CSV + "u1,7,nan,5\n", "line 11: the rating 'nan'"),
        (CSV + "\nu1,,3,5\n", "line 12: the item is missing"),
        (CSV + "u1,7,3,5,5\n", "line 11: it has 5 fields"),
        (CSV + "u1,7,3,01/02/2024\n", "line 11: the time '01/02/2024'"),
        ("u1,7\n" + CSV, "line 1: cannot tell the columns"),
        ("u1;7;3;5\n" + CSV, "line 1: cannot tell the columns"),
        ("u1 7 N/A 5\n" + SPACES, "line 1: the rating 'N/A'"),
        ("1 7\n" + SPACES, "line 1: cannot tell the columns"),
        ("Title\n\n" + HEADER + CSV + "u1,7,N/A,5\n", "line 14: the rating 'N/A'"),
        ("a,b,timestamp,rating\n" + CSV, "line 1: cannot tell the columns"),
        (HEADER, "0 ratings"),
        (CSV.encode("utf-16"), "line 1: this is UTF-16"),
        (gzip.compress(CSV.encode())[:-12], "cannot read"),
    ],
    ids=range(15),
)
def test_faults_are_named(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(Failure, match=message):
        read_ratings(tmp_path / "file")


def test_a_missing_file_is_one_line(tmp_path):
    result = run("demo", tmp_path / "[nope].csv")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "[nope].csv" in result.stderr
