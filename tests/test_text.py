import pytest

from composable_fsdp import ShardingError
from composable_fsdp._text import format_size, parse_size

SIZES = {
    80 * 10**9: ["80GB", "80 gb", "80g", " 80 G\n", "80\u00a0GB", "0.08TB", "80,000,000,000 B", 80e9],
    80 << 30: ["80GiB", "80 GiB", "80Gi", "81920MiB", "80gib", 80 << 30],
    24 * 10**9: ["24 gigabytes", "24 gigs", "24 GByte", "24 000 MB"],
    24 << 30: ["24 gibibytes", "24\u202f576 MiB"],
    1_500_000: ["1.5MB", "1,5 MB", "1_500kB", "1.5e6 bytes"],
}


@pytest.mark.parametrize(("size", "text"), [(size, text) for size in SIZES for text in SIZES[size]])
def test_sizes_are_read_as_people_type_them(size, text):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["80", "", "GB", "-1GB", "0GB", "80XB", "1,500GB", True, None, float("nan")])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(ShardingError, match="size"):
        parse_size(text)


def test_sizes_are_shown_with_three_digits():
    sizes = [0, 999, 1000, 999_600, 12_345_678, 80 * 10**9]
    assert list(map(format_size, sizes)) == ["0 B", "999 B", "1.00 kB", "1.00 MB", "12.3 MB", "80.0 GB"]
