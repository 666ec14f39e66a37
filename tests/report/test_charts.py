from itertools import combinations

import pandas as pd
import pytest
from matplotlib.transforms import Bbox

from stillhouse.report.charts import draw_accuracy_against_size


@pytest.mark.parametrize("name_prefix", ["s", "a-student-with-a-very-long-descriptive-name-"])
def test_size_chart_labels_cover_no_label_or_marker(name_prefix):
    rows = [("teacher", "teacher", 200_000, 0.995)]
    for index in range(8):
        rows.append((f"{name_prefix}{index}", "distilled", 6000 + 50 * index, 0.993))
        rows.append((f"{name_prefix}{index}", "control", 6000 + 50 * index, 0.98))
    table = pd.DataFrame(rows, columns=["model", "role", "parameters", "test_accuracy"])

    axes = draw_accuracy_against_size(table)

    boxes = [text.get_window_extent() for text in axes.texts]
    markers = axes.transData.transform(table[["parameters", "test_accuracy"]].to_numpy())
    assert len({text.get_text() for text in axes.texts}) == 9
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert not any(box.count_contains(markers) for box in boxes)
    assert Bbox.union([axes.bbox, *boxes]).bounds == pytest.approx(axes.bbox.bounds)
