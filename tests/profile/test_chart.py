import pytest
from support.models import Stack, backward, by_block

from composable_fsdp import ShardingError, profile
from composable_fsdp._profile.chart import draw
from composable_fsdp._profile.summary import Stretch

pytest.importorskip("matplotlib")


def test_a_report_draws_an_image_and_refuses_other_files(tmp_path):
    model = by_block()(Stack())
    with profile(model) as report:
        backward(model)
    report.plot(tmp_path / "step.png")
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ShardingError, match="must end in an image format"):
        report.plot(tmp_path / "step.txt")


def test_a_long_wait_is_labelled_with_the_late_rank_and_the_title_stays_text(tmp_path):
    waits = [Stretch(0, 0.99, "late_ranks", 5), Stretch(0.99, 1, "late_ranks", 6)]
    draw({0: waits, 5: [Stretch(0, 1, "rest")], 6: []}, r"$\bad$", tmp_path / "step.svg")
    image = (tmp_path / "step.svg").read_text()
    assert "for rank 5" in image and "for rank 6" not in image and r"$\bad$" in image
