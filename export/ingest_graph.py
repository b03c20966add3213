"""The graph that crops and resizes frames on the GPU. It has no weights, so one file serves every bundle.

After changing it, write the package's copy again with `python -m semint.export.ingest_graph`.

One run handles one plane of a picture, for any boxes. It builds each box's resize matrices from four
numbers for each output row and column (see `runtime.backends.gpu.ingest.runs`), so no shape depends on the
boxes. The plane's colours are added to `carried`, the `total` of the planes before it, and the last plane's
`output` is the encoder's input.
"""

import onnx

from ..runtime.backends.gpu.ingest import GRAPH


def _matrices(name: str, taps: str, places: str) -> str:
    """Taps [boxes, size, 4] and the source pixels' places [length] -> weights [boxes, size, length]."""
    return f"""
        {name}_middle, {name}_numbers = Split<axis=2>({taps}, one_three)
        {name}_halves = Cast<to=10>({name}_numbers)
        {name}_length, {name}_first, {name}_second = Split<axis=2>({name}_halves, ones)
        {name}_offset = Sub({places}, {name}_middle)
        {name}_away = Cast<to=10>({name}_offset)
        {name}_before = Less({name}_away, nothing)
        {name}_weight = Where({name}_before, {name}_first, {name}_second)
        {name}_distance = Abs({name}_away)
        {name}_inside = Less({name}_distance, {name}_length)
        {name} = Where({name}_inside, {name}_weight, nothing)"""


def ingest_graph() -> onnx.ModelProto:
    """The two large products are in fp16, which holds a grey level to a sixteenth or better."""
    return onnx.parser.parse_model(
        f"""
        <ir_version: 8, opset_import: ["": 18], producer_name: "semint">
        ingest (
            uint8[rows, columns, channels] pixels,
            float[rows] row_places,
            float[columns] column_places,
            float[boxes, height, 4] row_taps,
            float[boxes, width, 4] column_taps,
            float[channels, depth] colours,
            float[boxes, height, width, depth] carried
        ) => (float[boxes, height, width, depth] total, uint8[boxes, height, width, depth] output)
        <
            float16 nothing = {{0}}, float black = {{0}}, float white = {{255}},
            int64[2] one_three = {{1, 3}}, int64[3] ones = {{1, 1, 1}}, int64[2] by_row = {{0, -1}}, int64[2] same = {{0, 0}},
            int64[1] first = {{0}}, int64[1] rest = {{-1}}
        > {{
            {_matrices("down", "row_taps", "row_places")}
            {_matrices("across", "column_taps", "column_places")}
            values = Cast<to=10>(pixels)
            row_size = Shape<start=1>(values)
            lines = Reshape(values, by_row)
            short = MatMul(down, lines)
            pixel_shape = Concat<axis=0>(same, row_size)
            interleaved = Reshape(short, pixel_shape)
            planar = Transpose<perm=[0, 1, 3, 2]>(interleaved)
            column_count = Shape(column_places)
            line_shape = Concat<axis=0>(first, rest, column_count)
            planar_lines = Reshape(planar, line_shape)
            turned = Transpose<perm=[0, 2, 1]>(across)
            small_lines = MatMul(planar_lines, turned)
            height_count = Shape<start=1, end=2>(row_taps)
            width_count = Shape<start=1, end=2>(column_taps)
            small_shape = Concat<axis=0>(first, height_count, rest, width_count)
            small_planar = Reshape(small_lines, small_shape)
            small_half = Transpose<perm=[0, 1, 3, 2]>(small_planar)
            small = Cast<to=1>(small_half)
            coloured = MatMul(small, colours)
            total = Add(carried, coloured)
            clipped = Clip(total, black, white)
            rounded = Round(clipped)
            output = Cast<to=2>(rounded)
        }}"""
    )


if __name__ == "__main__":
    onnx.save(ingest_graph(), GRAPH)
