"""A video stream's display matrix, which rotates or mirrors its frames."""

from pipeline.media.streams import Fields

type Filter = tuple[str, ...]  # the name of an ffmpeg filter, and its arguments


def get_rotation(stream: Fields) -> int:
    """Return the stream's rotation in degrees."""
    return round(sum(float(data.get("rotation", 0)) for data in stream.get("side_data_list", [])))


def get_mirror_filters(stream: Fields) -> tuple[Filter, ...]:
    """Return the filters that apply the stream's display matrix if it mirrors the frames, and otherwise none.

    ffmpeg 4.4 and decord apply only a matrix's rotation.
    """
    matrices = [data["displaymatrix"] for data in stream.get("side_data_list", []) if "displaymatrix" in data]
    if not matrices:
        return ()
    # Each row is an offset and three numbers. The matrix maps (x, y) to (a x + c y, b x + d y).
    rows = [[int(number) for number in row.split()[1:3]] for row in matrices[0].strip().splitlines()]
    (a, b), (c, d) = rows[:2]
    if a * d - b * c >= 0:
        return ()
    filters: list[Filter] = []
    if abs(b) > abs(a):
        filters.append(("transpose", "cclock_flip"))
    if a + c < 0:
        filters.append(("hflip",))
    if b + d < 0:
        filters.append(("vflip",))
    return tuple(filters)
