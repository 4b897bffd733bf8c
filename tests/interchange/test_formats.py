"""Files that other programs wrote give the right rows, or a message that names the cause."""

import gzip
import json
import struct
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

import paramserver as ps
from paramserver.app.interchange import imports
from paramserver.app.interchange.weights import Choice, as_numbers
from paramserver.app.storage import Damaged

MATRIX = np.float32([[1, -2], [0.5, 4], [5, 6]])
LISTS = MATRIX.tolist()
IDS, NUMBERED = [7, 3, 2**40], [0, 1, 2]
WORDS = ["the", "café", "1984"]
GLOVE = "the 1 -2\ncafé 0.5 4\n1984 5 6\n"
WORD2VEC = b"3 2\n" + b"".join(
    word.encode() + b" " + row.tobytes() + b"\n" for word, row in zip(WORDS, MATRIX, strict=True)
)


def rows(path, **choice):
    arrays = imports.read(path, Choice(**choice), ps.hash_ids).arrays
    return arrays["ids"].tolist(), as_numbers(arrays["values"]).tolist()


def refusal(path, **choice):
    with pytest.raises(Damaged, match=path.name) as caught:
        rows(path, **choice)
    return str(caught.value)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f4"])
@pytest.mark.parametrize("order", "CF")
def test_a_matrix(tmp_path, dtype, order):
    np.save(tmp_path / "a.npy", MATRIX.astype(dtype, order))
    assert rows(tmp_path / "a.npy") == (NUMBERED, LISTS)


def test_the_content_tells_the_format_when_the_name_does_not(tmp_path):
    save_file({"weight": MATRIX}, tmp_path / "model.bin")
    assert rows(tmp_path / "model.bin") == (NUMBERED, LISTS)


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_one_tensor_of_many(tmp_path, suffix):
    tensors = {"items.weight": MATRIX, "out.bias": np.float32([1]), "vocabulary": np.int64(IDS)}
    path = tmp_path / f"model.{suffix}"
    np.savez(path, **tensors) if suffix == "npz" else save_file(tensors, path)
    listing = refusal(path)
    assert all(part in listing for part in ["--tensor", *tensors, "[3, 2]"])
    assert "no tensor 'items'" in refusal(path, tensor="items")
    assert "'vocabulary' may be the ids" in refusal(path, tensor="items.weight")
    assert rows(path, tensor="items.weight", id_tensor="vocabulary") == (IDS, LISTS)
    assert rows(path, tensor="items.weight", row_numbers=True) == (NUMBERED, LISTS)
    assert "--id-column is not for this format" in refusal(path, id_column="vocabulary")


def test_bfloat16(tmp_path):
    header = json.dumps({"w": {"dtype": "BF16", "shape": [3, 2], "data_offsets": [0, 12]}}).encode()
    upper_halves = (MATRIX.view(np.uint32) >> 16).astype("<u2").tobytes()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + upper_halves)
    assert rows(tmp_path / "a.safetensors") == (NUMBERED, LISTS)


def test_what_pytorch_saves(torch, tmp_path):
    from safetensors.torch import save_file

    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 1)).bfloat16()
    save_file(model.state_dict(), tmp_path / "a.safetensors", {"format": "pt"})
    assert rows(tmp_path / "a.safetensors", tensor="0.weight")[1] == model[0].weight.tolist()
    torch.save(model.state_dict(), tmp_path / "a.pt")
    assert "pickle" in refusal(tmp_path / "a.pt")


COLUMNS = {"dim_0": MATRIX[:, 0], "dim_1": MATRIX[:, 1]}
SPARK = [{"type": 1, "values": row} for row in LISTS]


@pytest.mark.parametrize(
    ("columns", "choice", "ids"),
    [
        ({"item_id": IDS, "title": WORDS, "embedding": LISTS}, {}, IDS),
        ({"movieId": IDS, "features": SPARK}, {}, IDS),
        ({"vector": pa.array(LISTS, pa.list_(pa.float32(), 2))}, {}, NUMBERED),
        ({"title": WORDS, "vector": LISTS}, {"row_numbers": True}, NUMBERED),
        (
            {"sku": IDS, "a": [[0]] * 3, "b": LISTS},
            {"id_column": "sku", "value_column": ["b"]},
            IDS,
        ),
        ({"id": IDS, **COLUMNS}, {"value_column": ["dim_*"]}, IDS),
        ({"id": IDS, **COLUMNS}, {"value_column": ["dim_0", "dim_1"]}, IDS),
    ],
)
def test_parquet(tmp_path, columns, choice, ids):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=2)
    assert rows(tmp_path / "a.parquet", **choice) == (ids, LISTS)


def test_a_folder_of_parquet_parts(tmp_path):
    table = pa.table({"id": IDS, "features": LISTS})
    pq.write_table(table[:2], tmp_path / "part-0.parquet")
    pq.write_table(table[2:], tmp_path / "part-1.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert rows(tmp_path) == (IDS, LISTS)


@pytest.mark.parametrize(
    ("columns", "mentions"),
    [
        ({"id": IDS, **COLUMNS}, ["--value-column", "dim_1", "float"]),
        ({"user_id": IDS, "item_id": IDS, "v": LISTS}, ["--id-column", "user_id", "item_id"]),
        ({"id": WORDS, "v": LISTS}, ["the ids are text, such as 'the'"]),
        ({"id": [1, None, 3], "v": LISTS}, ["'id' is empty in row 1"]),
        ({"id": IDS, "v": [[1.0], [None], [2.0]]}, ["id 3 is nan"]),
        ({"id": IDS, "v": [WORDS] * 3}, ["'v'", "not numbers"]),
        ({"id": [1], "v": [{"type": 0, "values": [1.0]}]}, ["sparse vectors"]),
    ],
)
def test_parquet_that_needs_a_choice_or_a_repair(tmp_path, columns, mentions):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    message = refusal(tmp_path / "a.parquet")
    assert all(mention in message for mention in mentions), message


VECTORS = {
    "glove.txt": GLOVE.encode(),
    "fasttext.vec": ("3 2\n" + GLOVE.replace("\n", " \n")).encode(),
    "windows.txt": (GLOVE + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs.tsv": GLOVE.replace(" ", "\t").encode(),
    "repeated.txt": (GLOVE + "the 9 9").encode(),
    "glove.txt.gz": gzip.compress(GLOVE.encode()),
    "word2vec.bin": WORD2VEC,
    "word2vec.bin.gz": gzip.compress(WORD2VEC),
}


@pytest.mark.parametrize("file", VECTORS)
def test_word_vectors(tmp_path, file):
    (tmp_path / file).write_bytes(VECTORS[file])
    assert rows(tmp_path / file) == (ps.hash_ids(WORDS).tolist(), LISTS)


@pytest.mark.parametrize("header", ["", "2 2\n"])
@pytest.mark.parametrize(("end", "doubts"), [("0.", 1), ("0.1", 1), ("0.125 ", 0), ("0.125\n", 0)])
def test_a_last_number_that_may_be_cut_short_is_shown(tmp_path, header, end, doubts):
    (tmp_path / "a.txt").write_text(f"{header}apple 1 2\npear 3 {end}")
    notes = imports.read(tmp_path / "a.txt", Choice(), ps.hash_ids).notes
    assert sum("cut short" in note and repr(end) in note for note in notes) == doubts
    assert len(notes) == 1 + doubts


def test_words_with_spaces_and_marks_stay_whole(tmp_path):
    words = [". . .", "new\xa0york", '"', "#", "nan"]
    (tmp_path / "a.txt").write_text("".join(f"{word} 1 2\n" for word in words), "utf-8")
    assert rows(tmp_path / "a.txt") == (ps.hash_ids(words).tolist(), [[1, 2]] * 5)


@pytest.mark.parametrize(
    ("file", "content", "mention"),
    [
        ("a.txt", GLOVE + "pear 1\n", "line 4 has 1 numbers"),
        ("a.txt", GLOVE + "pear 1 2 3\n", "line 4 has 3 numbers"),
        ("a.txt", GLOVE + "pear 1 0,5\n", "line 4 has '0,5'"),
        ("a.txt", GLOVE + "pear 1 nan\n", "'pear' (line 4) is nan"),
        ("a.tsv", "the\tn/a\t2\nof\t1\t2\n", "line 1 has 'n/a'"),
        ("a.txt", "4 2\n" + GLOVE, "says that it has 4 words, but it has 3"),
        ("a.txt", "0.5 1.5\n2.5 3.5\n", "plain matrix"),
        ("a.txt", "0 1.5\n2.5 3.5\n", "plain matrix"),
        ("a.csv", GLOVE.replace(" ", ","), "separated by spaces"),
        ("a.txt", GLOVE.encode("latin-1"), "line 2 is not UTF-8"),
        ("a.txt", GLOVE.encode("utf-16"), "line 1 is not UTF-8"),
        ("a.txt.gz", gzip.compress(GLOVE.encode())[:-12], "cut short"),
        ("a.bin", WORD2VEC[:-4], "at word 3 of 3"),
        ("a.pkl", b"\x80\x04].", "pickle"),
        ("a.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(15),
)
def test_faults_are_named(tmp_path, file, content, mention):
    (tmp_path / file).write_bytes(content.encode() if type(content) is str else content)
    assert mention in refusal(tmp_path / file)


def test_a_zip_file_lists_what_it_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "glove.zip", "w") as archive:
        archive.writestr("glove.50d.txt", GLOVE)
    assert "unzip it, and import one of ['glove.50d.txt']" in refusal(tmp_path / "glove.zip")


def test_pickled_objects_are_never_loaded(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return (tmp_path / "loaded").touch, ()

    np.save(tmp_path / "a.npy", np.array([MakesAFile()]))
    np.savez(tmp_path / "a.npz", values=np.array([MakesAFile()]))
    assert all("pickled" in refusal(tmp_path / file) for file in ("a.npy", "a.npz"))
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize("file", ["a.npy", "a.npz", "a.safetensors", "a.parquet"])
def test_a_file_cut_short_is_refused(tmp_path, file):
    np.save(tmp_path / "a.npy", MATRIX)
    np.savez(tmp_path / "a.npz", MATRIX)
    save_file({"w": MATRIX}, tmp_path / "a.safetensors")
    pq.write_table(pa.table({"w": LISTS}), tmp_path / "a.parquet")
    whole = (tmp_path / file).read_bytes()
    for length in range(0, len(whole), 7):
        (tmp_path / file).write_bytes(whole[:length])
        assert any(cause in refusal(tmp_path / file) for cause in ("cut short", "as Parquet"))
