import re

import pytest
import torch

pytest.importorskip("tqdm")
Image = pytest.importorskip("PIL.Image")

COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}
FORMS = [("RGB", "JPEG"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png")]


@pytest.fixture
def folder(tmp_path):
    """Each class is one colour, in the sizes and modes that ImageNet mixes. `val` has no green."""
    for split, names, count in [("train", COLOURS, 8), ("val", ["blue", "red"], 3)]:
        for name in names:
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(count):
                mode, suffix = FORMS[number % len(FORMS)]
                image = Image.new("RGB", (20 + 15 * number, 90 - 10 * number), COLOURS[name])
                image.convert(mode).save(tmp_path / split / name / f"{number}.{suffix}")
    return tmp_path


def test_two_ranks_learn_from_a_folder_and_the_plain_model_agrees(run_example, folder):
    sizes = [
        "--image-size",
        32,
        "--width",
        8,
        "--stages",
        1,
        1,
        "--batch-size",
        4,
        "--epochs",
        8,
        "--workers",
        0,
    ]
    options = ["--data", folder, "--out", folder / "out", "--flatten", "--recompute"]
    env = {"COMPOSABLE_FSDP_TRANSPORT": "collectives"}
    output = run_example("imagenet.py", *options, *sizes, ranks=2, env=env)
    assert re.findall(r"top-1 accuracy ([\d.]+)%", output)[-2:] == ["100.00", "100.00"]
    assert "scores the same" in output


@pytest.mark.soak
def test_one_process_trains_one_unit_on_fake_data(run_example, tmp_path):
    sizes = ["--image-size", 32, "--width", 4, "--batch-size", 4, "--workers", 1, "--no-nested"]
    assert "scores the same" in run_example("imagenet.py", "--fake-data", 8, "--out", tmp_path, *sizes)


def test_the_loader_gives_each_image_its_colour_and_its_class(import_example, folder):
    imagenet = import_example("imagenet")
    for stray in ["red/._0.jpg", "red/notes.txt", ".ipynb_checkpoints/0.png", "cover.png"]:
        (folder / "train" / stray).parent.mkdir(exist_ok=True)
        (folder / "train" / stray).write_text("no image")
    classes, training, held_out = imagenet.load(folder, 32)
    assert classes == ["blue", "green", "red"]
    assert [label for _, label in training] == [0] * 8 + [1] * 8 + [2] * 8
    assert [label for _, label in held_out] == [0] * 3 + [2] * 3
    for image, label in [*training, *held_out]:
        colour = (torch.tensor(COLOURS[classes[label]]) / 255 - imagenet.MEAN) / imagenet.DEVIATION
        torch.testing.assert_close(image, colour[:, None, None].expand(3, 32, 32), atol=0.05, rtol=0)


def test_a_cut_image_is_named(import_example, folder):
    path = folder / "val/blue/0.JPEG"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(OSError, match=re.escape(str(path))):
        import_example("imagenet").load(folder, 32)[2][0]


def test_a_held_out_class_that_is_never_trained_is_refused(import_example, folder):
    (folder / "val/red").rename(folder / "val/pink")
    with pytest.raises(ValueError, match="pink is a class that"):
        import_example("imagenet").load(folder, 32)


def test_held_out_images_that_are_not_sorted_into_classes_are_refused(import_example, folder):
    for path in list(folder.glob("val/*/*")):
        path.rename(folder / "val" / f"{path.parent.name}{path.name}")
    with pytest.raises(ValueError, match="Each class needs a folder"):
        import_example("imagenet").load(folder, 32)


def test_the_model_has_the_size_and_the_stride_of_resnet_50(import_example):
    model = import_example("imagenet").resnet(1000)
    assert sum(param.numel() for param in model.parameters()) == 25_557_032
    assert model[:-3](torch.zeros(1, 3, 64, 64)).shape == (1, 2048, 2, 2)


def test_the_rate_warms_up_and_then_falls_to_zero(import_example):
    factors = [import_example("classifier").rate_factor(step, 4, 12) for step in (0, 1, 3, 4, 8, 12)]
    assert factors == pytest.approx([0.25, 0.5, 1, 1, 0.5, 0])
