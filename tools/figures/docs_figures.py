"""Draw the plots and take the screenshots in the docs.

python -m tools.figures.docs_figures alignment docs/pictures/alignment.png
python -m tools.figures.docs_figures heads docs/pictures/heads.png [key=value ...]
python -m tools.figures.docs_figures pages runs/digits_semi docs/pictures
"""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import torch
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import dirl
from dirl.adapt import ConditionalAlignment, DomainAdversarial
from dirl.data.domains import load_domains
from dirl.inference.outputs import infer_store
from dirl.models.mlp import build_mlp
from tools.classifiers import require_classifier_result

# The clusters of the 2-D example: source classes 0 and 1, then target classes 0 and 1.
CLUSTER_MEANS = torch.tensor([[-2.5, -1.5], [-1.0, -1.0], [1.0, 1.0], [2.5, 1.5]])
POINTS_PER_CLUSTER, SHOT_COUNT, STEP_COUNT = 100, 4, 2000
CLUSTERS = torch.arange(4).repeat_interleave(POINTS_PER_CLUSTER)
LABELS, IS_SOURCE = CLUSTERS % 2, CLUSTERS < 2
IS_LABELLED = IS_SOURCE | (torch.arange(len(CLUSTERS)) % POINTS_PER_CLUSTER < SHOT_COUNT)

app = typer.Typer(add_completion=False)


def train_alignment(points: Tensor, conditional: bool, seed: int) -> tuple[Tensor, float]:
    """Return the learnt features [N, 2] of `points` [N, 2], and the accuracy on the unlabelled target points.

    The cross-entropy uses only the source, as in the paper's example.
    """
    torch.manual_seed(seed)
    encoder, head = nn.Sequential(build_mlp(2, (64, 64), 2), nn.BatchNorm1d(2, affine=False)), nn.Linear(2, 2)
    marginal, per_class = DomainAdversarial(2, (32, 32)), ConditionalAlignment(2, 2, (32, 32))
    optimiser = torch.optim.Adam(nn.ModuleList([encoder, head, marginal, per_class]).parameters(), 1e-2, (0.5, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEP_COUNT)
    for _ in range(STEP_COUNT):
        features = encoder(points)
        adversarial_losses = [marginal(features, IS_SOURCE)]
        if conditional:
            adversarial_losses.append(per_class(features, IS_SOURCE, LABELS.where(IS_LABELLED, -1)))
        loss = cross_entropy(head(features[IS_SOURCE]), LABELS[IS_SOURCE])
        optimiser.zero_grad()
        sum((losses.encoder + losses.discriminator for losses in adversarial_losses), loss).backward()
        optimiser.step()
        schedule.step()
    return features.detach(), float((head(features).argmax(1) == LABELS)[~IS_LABELLED].float().mean())


def scatter_domains(axes: Axes, points: Tensor, title: str) -> None:
    for cluster in range(4):
        domain, marker = ("source", "o") if cluster < 2 else ("target", "+")
        style = {"color": f"C{cluster % 2}", "marker": marker, "alpha": 0.25 if cluster < 2 else 0.9}
        axes.plot(*points[cluster == CLUSTERS].T, linestyle="", label=f"{domain}, class {cluster % 2}", **style)  # type: ignore[arg-type]
    axes.set(title=title, xticks=[], yticks=[])


@app.command("alignment")
def plot_alignment(output_file: Path, seed_count: Annotated[int, typer.Option("--seeds")] = 3) -> None:
    """Plot DIRL's 2-D example at the first seed, and print the target accuracy at every seed."""
    noise = torch.randn(len(CLUSTERS), 2, generator=torch.Generator().manual_seed(0))
    points = CLUSTER_MEANS[CLUSTERS] + 0.1**0.5 * noise
    figure = Figure((11, 3.7), layout="constrained")
    input_axes, *feature_axes = figure.subplots(1, 3)
    scatter_domains(input_axes, points, "Inputs")
    input_axes.legend()
    for axes, conditional in zip(feature_axes, (False, True), strict=True):
        title = "Marginal and conditional alignment" if conditional else "Marginal alignment alone"
        results = [train_alignment(points, conditional, seed) for seed in range(seed_count)]
        print(title, [f"{accuracy:.0%}" for _, accuracy in results])
        features, accuracy = results[0]
        scatter_domains(axes, features, f"{title}\ntarget accuracy {accuracy:.0%}")
    figure.savefig(output_file, dpi=90)


@app.command("heads")
def plot_heads(output_file: Path, overrides: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Plot MNIST's test images in the 2-D feature space that each head learns."""
    figure = Figure((11, 3.9), layout="constrained")
    for axes, head in zip(figure.subplots(1, 3), ("linear", "lgm", "rbf"), strict=True):
        with tempfile.TemporaryDirectory() as directory:
            model = f"model={{head: {head}, features: 2, feature_norm: false}}"
            run_overrides = [model, "train.steps=1500", "log.snapshots=0", f"output={directory}", *(overrides or [])]
            recipe = dirl.load_recipe(f"recipes/paper/{'lgm' if head == 'lgm' else 'rbf'}_mnist.yaml", run_overrides)
            result = require_classifier_result(dirl.fit(recipe))
        test_set = load_domains(recipe).test
        features = infer_store(result.model, test_set.images)[0]
        assert result.outcome.test is not None
        axes.scatter(*features.T, c=test_set.labels, cmap="tab10", s=2, linewidths=0)
        axes.set(title=f"{head}: {result.outcome.test.accuracy:.1%}", xticks=[], yticks=[])
    figure.savefig(output_file, dpi=90)


@app.command("pages")
def capture_pages(run_directory: Path, output_directory: Path) -> None:
    """Take screenshots of the top of a run's report, and of a full group on its labelling page, in Chromium."""
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        suggestion = dirl.suggest(dirl.load_run(run_directory), 30, Path(directory, "to_label.csv"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        pages = ("report", run_directory / "report.html", 1580), ("labelling", suggestion.page, 680)
        for name, file, height in pages:
            page = browser.new_page(viewport={"width": 1100, "height": height})
            page.goto(file.resolve().as_uri())
            if file == suggestion.page:
                group_sizes = [*map(len, suggestion.groups)]
                for _ in range(group_sizes.index(max(group_sizes))):
                    page.keyboard.press("ArrowRight")
            page.screenshot(path=output_directory / f"{name}.png")


if __name__ == "__main__":
    app()
