"""The terminal summary of `eval`, for a classifier and for a detector."""

from typing import TYPE_CHECKING

from dirl.cli.terminal import format_percentages, print_message, print_projector_hint, print_table

if TYPE_CHECKING:
    from dirl.commands.evaluate import Evaluation, LabelledMetrics
    from dirl.commands.evaluate_detector import DetectionEvaluation

# The per-class table shows recall and false alarms at this probability threshold.
PRINTED_THRESHOLD = 0.9
REJECTION_TITLES = {
    "rejected": "all\nrejected",
    "known_rejected": "known\nrejected",
    "unknown_accepted": "unknown\naccepted",
    "accepted_accuracy": "accuracy of\nthe accepted",
    "accuracy": "accuracy",
}


def print_evaluation(evaluation: Evaluation | DetectionEvaluation) -> None:
    """Print the scores of `evaluation`, or its prediction counts if it has no labels."""
    from dirl.commands.evaluate_detector import DetectionEvaluation

    if not evaluation.scored:
        print_table(["class", "predicted"], [[name, f"{count:,}"] for name, count in evaluation.predicted.items()])
    if isinstance(evaluation, DetectionEvaluation):
        _print_detection_evaluation(evaluation)
    else:
        _print_classification_evaluation(evaluation)


def _print_classification_evaluation(evaluation: Evaluation) -> None:
    if evaluation.scored:
        _print_labelled_metrics(evaluation.scored)
    else:
        print_message("There are no held-out labels of a known class, so accuracy is not measured.")
    if evaluation.rejections:
        names = [
            name for name in REJECTION_TITLES if any(getattr(row, name) is not None for row in evaluation.rejections)
        ]
        rows = [
            [
                _format_threshold(score.max_novelty, evaluation.max_novelty),
                *format_percentages(*(getattr(score, name) for name in names)),
            ]
            for score in evaluation.rejections
        ]
        print_table(["--max-novelty", *(REJECTION_TITLES[name] for name in names)], rows)
        print_message(f"Predicted unknown: {evaluation.novel:.1%}.")
    if (distance := evaluation.shift.get("proxy_a_distance")) is not None:
        print_message(f"Proxy A-distance from the source: {distance:.2f} (0 is indistinguishable, 2 is separable).")
    print_message(f"The files are in {evaluation.folder}.")
    if evaluation.shift:
        print_projector_hint("the embeddings of these images and the source", evaluation.folder)


def _print_labelled_metrics(metrics: LabelledMetrics) -> None:
    from dirl.report.measured_verdict import describe_seen_images

    threshold_scores = [score for score in metrics.thresholds if score.threshold == PRINTED_THRESHOLD]
    rows = [
        [
            class_score.label,
            f"{class_score.images:,}",
            *format_percentages(class_score.recall, class_score.precision),
            class_score.mistaken_for or "-",
            *format_percentages(threshold_score.recall, threshold_score.false_alarms),
        ]
        for class_score, threshold_score in zip(metrics.classes, threshold_scores, strict=True)
    ]
    threshold_columns = [f"{name}\nat {PRINTED_THRESHOLD}" for name in ("recall", "false alarms")]
    print_table(["class", "images", "recall", "precision", "mistaken\nfor", *threshold_columns], rows)
    test, headline = metrics.test, metrics.test.headline
    (low, high), counts_rejections = headline.interval, headline is not test
    print_message(
        f"Accuracy {headline.accuracy:.1%} on {headline.count:,} images (95% interval {low:.1%} to {high:.1%})"
        + (", counting a false rejection as an error." if counts_rejections else ".")
    )
    if open_set := test.open_set:
        print_message(
            f"{open_set.unknown_accuracy:.1%} of the {open_set.unknown_count:,} images of no known class are rejected, "
            f"and {open_set.known_accuracy:.1%} of the others get their class. Novelty's AUROC is {open_set.auroc:.1%}."
        )
    if metrics.in_target_count:
        print_message(describe_seen_images(metrics.in_target_count))
    if counts_rejections:
        print_message(f"Without rejection, as in the table above, accuracy on known classes is {test.accuracy:.1%}.")
    print_message(f"Balanced accuracy {test.balanced_accuracy:.1%}. Calibration error {metrics.calibration.error:.1%}.")


def _print_detection_evaluation(evaluation: DetectionEvaluation) -> None:
    if scored := evaluation.scored:
        rows = [[label, f"{box_count:,}", *format_percentages(*values)] for label, box_count, *values in scored.classes]
        threshold_columns = [f"{name}\nat {evaluation.threshold:g}" for name in ("precision", "recall")]
        print_table(["class", "boxes", "AP", "AP50", *threshold_columns], rows)
        print_message(f"AP {scored.test.ap:.1%} and AP50 {scored.test.ap50:.1%} on {scored.test.count:,} frames.")
        if scored.in_target_count:
            print_message(
                f"The run adapted to {scored.in_target_count:,} of these frames, without their boxes. "
                "It may score lower on new frames."
            )
    else:
        print_message(f"The {evaluation.frame_count:,} frames have no held-out true boxes, so AP is not measured.")
    if evaluation.thresholds:
        rows = [
            [
                _format_threshold(point.threshold, evaluation.threshold),
                *format_percentages(point.precision, point.recall),
                f"{point.false_positives_per_frame:.2f}",
            ]
            for point in evaluation.thresholds
        ]
        print_table(["--threshold", "precision", "recall", "false boxes\nper frame"], rows)
    print_message(f"The files are in {evaluation.folder}.")


def _format_threshold(threshold: float, current_threshold: float) -> str:
    return f"{threshold:g}" + (" (in use)" if threshold == current_threshold else "")
