"""--data_dir: what reaches the model, and what the user is told about bad files."""

import numpy as np
import pytest

from launcher.payload.cnn.errors import BadData, BadModel
from tests.payload.lab import NETS, cluster_flags

COUNT = 24
LABELS = np.arange(COUNT) % 3
IMAGES = np.random.default_rng(0).integers(0, 256, (COUNT, 6, 4, 3), dtype="uint8")
IMAGES[:, 0, 0, 0] = range(COUNT)
RECORDS = "train-00001-of-00002"


@pytest.fixture
def folder(lab, tmp_path):
    lab.call("write_images", tmp_path / "images", IMAGES, LABELS)
    return tmp_path / "images"


@pytest.fixture
def records(lab, tmp_path):
    lab.call("write_records", tmp_path / "records", IMAGES, LABELS + 1)
    return tmp_path / "records"


def read(lab, data, *words, net="plain", batch=COUNT, steps=1):
    return lab.call("batches", [f"--model={NETS}:{net}", f"--data_dir={data}", f"--batch_size={batch}", *words], steps)


def numbers(images):
    return np.rint((images[:, 0, 0, 0] + 1) * 127.5).astype(int).tolist()


@pytest.mark.parametrize("kind", ["folder", "records"])
def test_training_on_files_learns_what_keras_learns_from_the_arrays(lab, request, kind):
    data = request.getfixturevalue(kind)
    expected = lab.call("reference", data=(IMAGES / 127.5 - 1, LABELS))["last"]
    np.testing.assert_allclose(lab.train(f"--data_dir={data}", batch=COUNT).weights, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "records"])
@pytest.mark.parametrize(("mode", "ps"), [("distributed_replicated", 1), ("collective_all_reduce", 0)])
def test_a_cluster_learns_the_same_from_its_parts(lab, request, kind, mode, ps):
    words = [f"--data_dir={request.getfixturevalue(kind)}", f"--variable_update={mode}", "--num_gpus=2"]
    expected = lab.call("reference", data=(IMAGES / 127.5 - 1, LABELS))["last"]
    np.testing.assert_allclose(lab.train(*words, workers=2, ps=ps, batch=COUNT // 4).weights, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "records"])
def test_a_staged_share_is_split_among_this_workers_devices_alone(lab, request, kind):
    data = request.getfixturevalue(kind)
    (data / ".launcher-share").touch()
    (data / "class3").mkdir()
    words = [*cluster_flags(2), "--variable_update=collective_all_reduce", "--task_index=1", "--num_gpus=2"]
    epochs = [[numbers(images) for images, _ in step] for step in read(lab, data, *words, batch=COUNT // 2, steps=2)]
    assert [sorted(first + second) for first, second in epochs] == [list(range(COUNT))] * 2
    assert epochs[0] != epochs[1]


@pytest.mark.slow
def test_pixels_fit_the_model(lab, folder):
    (((raw, _),),) = read(lab, folder, net="rescaling")
    np.testing.assert_array_equal(raw[np.argsort(raw[:, 0, 0, 0])], IMAGES)
    (((grey, _),),) = read(lab, folder, net="grey")
    expected = (IMAGES @ [0.299, 0.587, 0.114]) / 127.5 - 1
    np.testing.assert_allclose(np.sort(grey.ravel()), np.sort(expected.ravel()), atol=1e-3)


@pytest.mark.slow
def test_distortions_change_the_images_but_not_their_labels(lab, tmp_path):
    ramp = np.broadcast_to(np.linspace(0, 20, 30)[None, :, None], (40, 30, 3))
    images = [lab.call("jpeg", (ramp + level).astype("uint8")) for level in (40, 200)]
    lab.call("write_records", tmp_path, images, [0, 1])
    for words, is_varied in [([], False), (["--distortions"], True)]:
        (((batch, labels),),) = read(lab, tmp_path, "--first_label=0", *words)
        assert (batch.mean(axis=(1, 2, 3)) > 0).tolist() == (labels == 1).tolist()
        assert (len(np.unique(batch, axis=0)) > 2) == is_varied
        assert (batch[:, 0, 0, 0] > batch[:, 0, -1, 0]).any() == is_varied


@pytest.mark.parametrize(("kind", "classes"), [("folder", 3), ("records", 1001)])
@pytest.mark.slow
def test_a_named_model_gets_the_classes_of_the_data(lab, request, kind, classes):
    (output,) = lab.train("--model=tiny", f"--data_dir={request.getfixturevalue(kind)}").outputs
    assert f"{classes} classes out" in output


@pytest.mark.parametrize(
    ("kind", "name", "spoil", "why"),
    [
        ("records", RECORDS, lambda data: b"", "is empty"),
        ("records", RECORDS, lambda data: b"no records in here at all", "corrupted"),
        ("records", RECORDS, lambda data: data[:-10], "truncated"),
        ("records", RECORDS, lambda data: data[:-50] + b"?" * 8 + data[-42:], "corrupted"),
        ("folder", "class1/4.png", lambda data: b"", "empty"),
        ("folder", "class1/4.png", lambda data: b"<html>", "format"),
        ("folder", "class1/4.png", lambda data: data[:60], "PNG"),
    ],
)
def test_a_spoilt_file_is_named(lab, request, kind, name, spoil, why):
    data = request.getfixturevalue(kind)
    (data / name).write_bytes(spoil((data / name).read_bytes()))
    with pytest.raises(BadData, match=f"^{data / name}.{{0,100}}{why}"):
        read(lab, data, batch=2, steps=COUNT)


@pytest.mark.parametrize(
    ("image", "label", "why"), [(b"junk", 1, "format"), (IMAGES[0], 6, r"1 to 5.*6"), (IMAGES[0], 0, "--first_label")]
)
@pytest.mark.slow
def test_a_bad_record_in_a_sound_file_names_the_file(lab, tmp_path, image, label, why):
    lab.call("write_records", tmp_path, [*IMAGES[:5], image], [1] * 5 + [label])
    with pytest.raises(BadData, match=f"^{tmp_path / RECORDS}: .{{0,150}}{why}"):
        read(lab, tmp_path, "--num_gpus=2")


@pytest.mark.slow
def test_missing_or_unfit_data_is_named(lab, folder, tmp_path):
    (tmp_path / "empty").mkdir()
    lab.call("write_records", tmp_path / "few", IMAGES[:1], [1], files=1)
    for data, words, message in [
        (tmp_path / "nowhere", [], "nowhere: No such file"),
        (folder / "class0/0.png", [], "0.png: Not a directory"),
        (tmp_path / "empty", [], "empty holds no TFRecords"),
        (tmp_path, [], "empty holds no images"),
        (tmp_path / "few", ["--num_gpus=2"], "few has too few examples for 2 devices"),
        (folder, [f"--model={NETS}:two_classes"], "images has 3 classes, but .* has 2 outputs"),
    ]:
        with pytest.raises(BadData, match=message):
            read(lab, data, *words)
    with pytest.raises(BadModel, match="images need"):
        read(lab, folder, net="flat")
    (folder / "class0/gone.jpg").symlink_to("nowhere")
    with pytest.raises(BadData, match=r"gone\.jpg"):
        read(lab, folder, steps=2)
