"""The graph that crops and resizes frames on the GPU. It has no weights, so one file serves every bundle.

After changing it, write the package's copy again with `python -m semint.export.ingest_graph`.

One run handles one plane of a picture, for any boxes. It looks up four numbers for each output row and
column (see `runtime.backends.gpu.ingest.runs`) and builds the resize matrices from them, so no shape depends
on the boxes. The plane's colours are added to `carried`, the `total` of the planes before it, and the last
plane's `output` is the encoder's input.
"""

import onnx

from ..runtime.backends.gpu.ingest import GRAPH


def _matrices(name: str, axis: str) -> str:
    """Each box's weights along one axis, [boxes, size, source pixels]."""
    return f"""
        {name}_span = Sub({axis}_last, {axis}_first)
        {name}_spans = Reshape({name}_span, rest)
        {name}_index = Cast<to=6>({name}_spans)
        {name}_taps = Gather({axis}_runs, {name}_index)
        {name}_within, {name}_numbers = Split<axis=2>({name}_taps, one_three)
        {name}_middle = Add({name}_within, {axis}_first)
        {name}_halves = Cast<to=10>({name}_numbers)
        {name}_length, {name}_first, {name}_second = Split<axis=2>({name}_halves, ones)
        {name}_offset = Sub({axis}_places, {name}_middle)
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
            float[rows, height, 4] row_runs,
            float[columns, width, 4] column_runs,
            float[boxes, 1, 4] edges,
            float[channels, depth] colours,
            float[boxes, height, width, depth] carried
        ) => (float[boxes, height, width, depth] total, uint8[boxes, height, width, depth] output)
        <
            float16 nothing = {{0}}, float black = {{0}}, float white = {{255}},
            int64[2] one_three = {{1, 3}}, int64[3] ones = {{1, 1, 1}}, int64[4] four = {{1, 1, 1, 1}},
            int64[2] by_row = {{0, -1}}, int64[1] first = {{0}}, int64[1] rest = {{-1}}
        > {{
            row_first, row_last, column_first, column_last = Split<axis=2>(edges, four)
            {_matrices("down", "row")}
            {_matrices("across", "column")}
            values = Cast<to=10>(pixels)
            lines = Reshape(values, by_row)
            all_down = Flatten<axis=2>(down)
            short = MatMul(all_down, lines)
            boxes_and_height = Shape<end=2>(carried)
            row_size = Shape<start=1>(values)
            pixel_shape = Concat<axis=0>(boxes_and_height, row_size)
            interleaved = Reshape(short, pixel_shape)
            planar = Transpose<perm=[0, 1, 3, 2]>(interleaved)
            column_count = Shape(column_places)
            line_shape = Concat<axis=0>(first, rest, column_count)
            planar_lines = Reshape(planar, line_shape)
            turned = Transpose<perm=[0, 2, 1]>(across)
            small_lines = MatMul(planar_lines, turned)
            width_count = Shape<start=2, end=3>(carried)
            small_shape = Concat<axis=0>(boxes_and_height, rest, width_count)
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
