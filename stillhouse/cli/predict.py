"""`stillhouse predict`."""

import csv
import sys
from itertools import batched
from typing import Annotated

from typer import Argument, Option

from stillhouse.cli.context import redirect_logs_to_stderr
from stillhouse.cli.options import DepthOption, ModelArgument, UnreadableOption
from stillhouse.data.codec.strings import escape_csv_formula


def predict(
    model: ModelArgument,
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Image files, directories or datasets.")
    ],
    top: Annotated[
        int, Option(min=1, help="The number of classes to list for each image (top-k).")
    ] = 1,
    min_confidence: Annotated[
        float,
        Option(
            min=0,
            max=1,
            help="Leave the class empty below this confidence, and for out-of-distribution images.",
        ),
    ] = 0.0,
    flag_out_of_distribution: Annotated[
        bool,
        Option(
            "--flag-out-of-distribution",
            help="Add the column out_of_distribution: true for noise, a blank frame or the like.",
        ),
    ] = False,
    unreadable: UnreadableOption = "fail",
    depth: DepthOption = None,
) -> None:
    """Classify images, and print a CSV of id, class and confidence."""
    from stillhouse.inference.predict import predict as predict_images

    with redirect_logs_to_stderr():
        predictions = predict_images(
            model,
            *inputs,
            unreadable=unreadable,
            top=top,
            min_confidence=min_confidence,
            depth=depth,
        )

    header = ["id", "class", "confidence"]
    for rank in range(2, top + 1):
        header += [f"class_{rank}", f"confidence_{rank}"]
    if flag_out_of_distribution:
        header.append("out_of_distribution")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    # Each image has `top` consecutive predictions, the most confident first.
    for image_predictions in batched(predictions, top, strict=False):
        row = [escape_csv_formula(image_predictions[0].id)]
        for prediction in image_predictions:
            row += [escape_csv_formula(prediction.label or ""), f"{prediction.confidence:.4f}"]
        if flag_out_of_distribution:
            row.append("true" if image_predictions[0].is_out_of_distribution else "false")
        writer.writerow(row)
