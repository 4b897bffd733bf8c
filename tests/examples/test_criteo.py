"""The DeepFM example reads Criteo's rows in the forms in which they get passed around."""

import gzip

import pytest

from examples.deepfm.criteo import read_rows
from examples.deepfm.lines import BadData

HEADER = ["Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
# Row n has a blank count, and its last n hashes are blank.
EXPECTED = [
    (
        n % 2,
        [0, *range(n - 1, n + 11)],
        [f"{100 * n + k:08x}" if k < 26 - n else "" for k in range(26)],
    )
    for n in range(6)
]
ROWS = [[str(label), "", *map(str, counts[1:]), *hashes] for label, counts, hashes in EXPECTED]
WITH_IDS = [[str(10_000_000 + n), *row] for n, row in enumerate(ROWS)]
LIBRARY_HEADER = ["label", *(f"int_{n}" for n in range(13)), *(f"cat_{n}" for n in range(26))]


def text(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def trimmed(content):
    return "".join(line.rstrip("\t,") + "\n" for line in content.splitlines())


FORMS = {
    "tabs": text(ROWS, "\t"),
    "trimmed": trimmed(text(ROWS, "\t")),
    "csv": text([HEADER, *ROWS]),
    "kaggle": text([["Id", *HEADER], *WITH_IDS]),
    "kaggle-trimmed": trimmed(text([["Id", *HEADER], *WITH_IDS])),
    "ids-without-header": text(WITH_IDS),
    "pandas-index": text([["", *HEADER], *WITH_IDS]),
    "pandas-numbered": text([list(map(str, range(40))), *ROWS]),
    "other-headings": text([LIBRARY_HEADER, *ROWS]),
    "reversed": text(row[::-1] for row in [HEADER, *ROWS]),
    "quoted": text([f'"{cell}"' for cell in row] for row in [HEADER, *ROWS]),
    "nan": text([cell or "NaN" for cell in row] for row in ROWS),
    "excel": "\ufeffsep=;\r\n" + text([HEADER, *ROWS], ";").replace("\n", "\r\n"),
    "title": "Criteo, day 1\n\n" + text([HEADER, *ROWS]),
    "joined": text([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, form):
    (path := tmp_path / "train.txt").write_text(FORMS[form], "utf-8", newline="")
    assert list(read_rows(path)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "mention"),
    [
        (text(ROWS, " "), "line 1: .* separated by tab"),
        (text([*ROWS, ["2", *ROWS[0][1:]]]), "line 7: the label is '2'"),
        (text([["1", "1,5", *ROWS[0][2:]]], "\t"), "line 1: I1 is '1,5'"),
        (text([*ROWS, [*ROWS[0], "more"]]), "line 7: it has 41 fields"),
        (text(row[1:] for row in [HEADER, *ROWS]), "line 1: the header has no label"),
        (text(ROWS)[:-60], "line 6: .* cut short"),
        (text([["1", "1.382", *ROWS[0][2:]]]), "line 1: I1 is '1.382', which may mean thousands"),
        ("", "is empty"),
        (text(ROWS).encode("utf-16"), "UTF-16"),
        (gzip.compress(text(ROWS).encode())[:-12], "cannot read"),
    ],
    ids=range(10),
)
def test_faults_are_named(tmp_path, content, mention):
    (path := tmp_path / "train").write_bytes(content.encode() if type(content) is str else content)
    with pytest.raises(BadData, match=mention):
        list(read_rows(path))
