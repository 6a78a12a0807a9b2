"""The verdict and report.html, built from the run directory alone."""

from pathlib import Path

from dirl.metrics.domain_gap import THRESHOLDS
from dirl.metrics.embedding_sample import Embedding
from dirl.metrics.verdict import build_verdict
from dirl.recipe.methods import METHODS
from dirl.report.charts import build_charts
from dirl.report.class_rows import build_class_rows, sort_class_changes
from dirl.report.feature_map import build_feature_map
from dirl.report.html import write_page
from dirl.report.measured_verdict import add_measurements, choose_next_step
from dirl.runs.directory import RECIPE_FILE, REPORT_FILE, Metrics, RunDirectory
from dirl.runs.domain_gap import read_domain_gap, read_unadapted_embedding


def write_report(run: RunDirectory) -> Metrics:
    """Write the report, and add the verdict to the run's metrics."""
    classes, metrics, summary = run.read_metadata().classes, run.read_metrics(), run.read_summary()
    label_free_verdict = (
        build_verdict(summary.diagnostics, classes, read_domain_gap(run, summary)) if summary.diagnostics else None
    )
    verdict = add_measurements(
        label_free_verdict, metrics.method_results, summary, classes, metrics.test_in_target, metrics.comparison
    )
    panels, points = _select_panels(run, metrics), None
    if summary.embedding_sample and panels:
        points = build_feature_map(summary.embedding_sample, panels, classes, ["simulated", "real"])
    write_page(
        run.path / REPORT_FILE,
        "report.html",
        title=run.path.resolve().name,
        verdict=verdict,
        comparison=metrics.comparison,
        class_changes=sort_class_changes(metrics.comparison) if metrics.comparison else [],
        gap_thresholds=THRESHOLDS,
        scores={METHODS[result.method].title: result.test for result in metrics.method_results if result.test},
        # The directory may be moved, so the command's paths are relative to it.
        next_step=choose_next_step(Path(), verdict, metrics.test, bool(run.read_recipe().data.target)),
        notes=metrics.notes,
        summary=summary,
        rows=build_class_rows(summary, classes, verdict.flags if verdict else [], metrics.test),
        points=points,
        charts=build_charts(run.read_history(metrics.method).curves),
        recipe=(run.path / RECIPE_FILE).read_text("utf-8").split("\n"),
    )
    run.write_metrics(metrics := metrics.model_copy(update={"verdict": verdict}))
    return metrics


def _select_panels(run: RunDirectory, metrics: Metrics) -> dict[str, Embedding]:
    """Return embeddings by title: the unadapted model's, or else the initial model's, then the final model's."""
    embeddings, panels = run.read_history(metrics.method).embeddings, {}
    if "last" not in embeddings:
        return {}
    if unadapted := read_unadapted_embedding(run):
        title = (
            "Before adaptation: trained on simulation only"
            if "source_only" in metrics.baselines
            else "Before adaptation"
        )
        panels[title] = unadapted
    elif "first" in embeddings:
        panels["Start: the model at step 0"] = embeddings["first"]
    return panels | {f"After: {METHODS[metrics.method].title}": embeddings["last"]}
