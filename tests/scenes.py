"""Writers of annotated scenes in each supported format. A scene is a list of (label, x, y, w, h)."""

import csv
import json
from itertools import groupby
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

from dirl.data.formats.entry import Entry
from dirl.data.formats.listing import list_entry
from dirl.data.role import SOURCE
from dirl.data.validation.report import ValidationReport
from dirl.recipe.data import DataConfig

WIDTH, HEIGHT = 96, 64
SCENES = [[("disc", 6, 10, 30, 28), ("wedge", 54, 20 + index, 26, 30)] for index in range(3)]
WRITERS = {}


def save_file(path, content):
    """Write an array, text or JSON to `path`. An integer `content` is the seed of a noise image."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, int):
        content = np.random.default_rng(content).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    if isinstance(content, np.ndarray):
        np.save(path, content) if path.suffix == ".npy" else Image.fromarray(content).save(path, compress_level=0)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def list_with_report(path, role=SOURCE, **config):
    """Return the samples of `path` and the validation report. `config` holds `DataConfig` fields."""
    report = ValidationReport()
    return list_entry(Entry(str(Path(path).resolve()), role, DataConfig(source="x", **config), report)), report


def list_labelled_boxes(path, role=SOURCE, **config):
    samples, report = list_with_report(path, role, **config)
    report.report_bad_images(False)
    report.require_sound()
    return sorted((sample.label, *(round(value, 1) for value in sample.box or ())) for sample in samples)


def collect_messages(path, role=SOURCE, **config):
    report = list_with_report(path, role, **config)[1]
    return "\n".join(report.problems + report.bad_images + report.notes)


def get_class_names(scenes):
    return sorted({label for scene in scenes for label, *_ in scene})


def make_mask(x, y, w, h):
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
    pixels[y : y + h, x : x + w] = 255
    return pixels


def encode_rle(pixels):
    return [0] * bool(pixels.flat[0]) + [len(list(group)) for _, group in groupby(pixels.ravel().tolist())]


def make_triangle(x, y, w, h):
    return [[x, y + h], [x + w, y + h], [x + w / 2, y]]


def make_diamond(x, y, w, h):
    """Return x1, y1, ..., x4, y4 of a quadrilateral that touches each side of the box."""
    return [x + w / 2, y, x + w, y + h / 2, x + w / 2, y + h, x, y + h / 2]


def register_writer(*variants):
    """Add the decorated `write_FORMAT` to `WRITERS` as "FORMAT-VARIANT". A writer returns the path to read."""

    def register_variants(function):
        for variant in variants or [None]:
            name = function.__name__.removeprefix("write_") + f"-{variant}" * bool(variant)
            WRITERS[name] = lambda root, scenes, variant=variant: function(Path(root), scenes, variant) or Path(root)
        return function

    return register_variants


@register_writer("devkit", "adjacent", "edges", "polygon")
def write_voc(root, scenes, variant):
    def make_shape(x, y, w, h):
        if variant == "polygon":
            return (
                "<polygon>"
                + "".join(f"<pt><x>{a}</x><y>{b}</y></pt>" for a, b in make_triangle(x, y, w, h))
                + "</polygon>"
            )
        left, top = (float(x), float(y)) if variant == "edges" else (x + 1, y + 1)
        return f"<bndbox><xmin>{left}</xmin><ymin>{top}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox>"

    for index, scene in enumerate(scenes):
        body = "".join(f"<object><name>{escape(label)}</name>{make_shape(*box)}</object>" for label, *box in scene)
        is_adjacent = variant == "adjacent"
        save_file(
            root / ("" if is_adjacent else "Annotations") / f"{index}.xml",
            f"<annotation><filename>old.jpg</filename>{body}</annotation>",
        )
        save_file(root / ("" if is_adjacent else "JPEGImages") / f"{index}.png", index)
        save_file(root / f"SegmentationClass/{index}.png", make_mask(0, 0, 9, 9))


@register_writer("ultralytics", "yaml", "darknet", "polygon", "images")
def write_yolo(root, scenes, variant):
    def format_coordinates(x, y, w, h):
        points = make_triangle(x, y, w, h) if variant == "polygon" else [[x + w / 2, y + h / 2], [w, h]]
        return " ".join(f"{a / WIDTH:.6f} {b / HEIGHT:.6f}" for a, b in points)

    images, labels = ("obj_train_data",) * 2 if variant == "darknet" else ("images/train", "labels/train")
    for index, scene in enumerate(scenes):
        save_file(root / images / f"{index}.png", index)
        save_file(
            root / labels / f"{index}.txt",
            "".join(f"{get_class_names(scenes).index(label)} {format_coordinates(*box)}\n" for label, *box in scene),
        )
    if variant == "darknet":
        save_file(root / "obj.names", "\n".join(get_class_names(scenes)))
    else:
        names_yaml = "".join(
            f"  {position}: {json.dumps(name)}\n" for position, name in enumerate(get_class_names(scenes))
        )
        save_file(root / "data.yaml", f"path: /content/datasets/parts\ntrain: ../images/train\nnames:\n{names_yaml}")
    return {"yaml": root / "data.yaml", "images": root / images}.get(variant)


def write_oriented_boxes(root, scenes):
    for index, scene in enumerate(scenes):
        save_file(root / f"train/images/{index}.png", index)
        rows = (" ".join(map(str, [*make_diamond(*box), label, 0])) for label, *box in scene)
        save_file(root / f"train/labelTxt/{index}.txt", "\n".join(rows))
    save_file(root / "data.yaml", f"train: ../train/images\nnames: {json.dumps(get_class_names(scenes))}")
    return root


WRITERS["yolo-oriented"] = lambda root, scenes: write_oriented_boxes(Path(root), scenes)


@register_writer("rectangle", "polygon", "mask")
def write_labelme(root, scenes, variant):
    def make_points(x, y, w, h):
        corners = {"rectangle": [[x + w, y + h], [x, y]], "mask": [[x, y], [x + w - 1, y + h - 1]]}
        return corners.get(variant) or make_triangle(x, y, w, h)

    for index, scene in enumerate(scenes):
        shapes = [{"label": label, "shape_type": variant, "points": make_points(*box)} for label, *box in scene]
        save_file(
            root / f"{index}.json",
            {"shapes": shapes, "imagePath": f"..\\gone\\{index}.png", "imageWidth": WIDTH, "imageHeight": HEIGHT},
        )
        save_file(root / f"{index}.png", index)


@register_writer("official", "cvat", "file", "unity", "roboflow", "polygon", "mask")
def write_coco(root, scenes, variant):
    file, directory = {
        "official": ("annotations/instances_val2017.json", "val2017"),
        "unity": ("instances.json", "images"),
        "roboflow": ("train/_annotations.coco.json", "train"),
    }.get(variant, ("annotations/instances_Train.json", "images/Train"))

    def make_shape(*box):
        if variant == "mask":
            return {
                "segmentation": {"counts": encode_rle(make_mask(*box).T), "size": [HEIGHT, WIDTH]},
                "iscrowd": 1,
                "attributes": {},
            }
        return (
            {"bbox": [], "segmentation": [np.ravel(make_triangle(*box)).tolist()]}
            if variant == "polygon"
            else {"bbox": box}
        )

    content = {
        "images": [
            {"id": index + 5, "file_name": save_file(root / directory / f"{index}.png", index).name}
            for index in range(len(scenes))
        ],
        "categories": [{"id": 3 * position, "name": name} for position, name in enumerate(get_class_names(scenes))],
        "annotations": [
            {"image_id": index + 5, "category_id": 3 * get_class_names(scenes).index(label), **make_shape(*box)}
            for index, scene in enumerate(scenes)
            for label, *box in scene
        ],
    }
    save_file(root / file, content)
    if variant in ("official", "unity"):
        other = "semantic.json" if variant == "unity" else "annotations/captions_val2017.json"
        save_file(root / other, content | {"annotations": [{"image_id": 5, "caption": "a disc"}]})
    return root / file if variant == "file" else None


@register_writer("box", "polygon", "ellipse", "mask", "track")
def write_cvat(root, scenes, variant):
    def make_shape(x, y, w, h):
        return {
            "polygon": 'polygon points="{}"'.format(";".join(f"{a},{b}" for a, b in make_triangle(x, y, w, h))),
            "ellipse": f'ellipse cx="{x + w / 2}" cy="{y + h / 2}" rx="{h / 2}" ry="{w / 2}" rotation="90"',
            "mask": f'mask rle="0, {w * h}" left="{x}" top="{y}" width="{w}" height="{h}"',
        }.get(variant, f'box xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"')

    body = ""
    for index, scene in enumerate(scenes):
        name = save_file(root / f"images/frame_{index:06}.PNG", index).name
        if variant == "track":
            for label, *box in scene:
                outside_shape = f'<{make_shape(*box)} frame="{index + 1}" outside="1"/>'
                visible_shape = f'<{make_shape(*box)} frame="{index}" outside="0"/>'
                body += f"<track label={quoteattr(label)}>{visible_shape}{outside_shape}</track>"
        else:
            shapes = "".join(f"<{make_shape(*box)} label={quoteattr(label)}/>" for label, *box in scene)
            body += f'<image name="{name}" width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'
    save_file(root / "annotations.xml", f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{body}</annotations>')


@register_writer()
def write_datumaro(root, scenes, _):
    items = [
        {
            "id": save_file(root / f"images/default/{index}.png", index).stem,
            "annotations": [
                {"type": "bbox", "label_id": get_class_names(scenes).index(label), "bbox": box} for label, *box in scene
            ],
        }
        for index, scene in enumerate(scenes)
    ]
    categories = {"label": {"labels": [{"name": name} for name in get_class_names(scenes)]}}
    save_file(root / "annotations/default.json", {"categories": categories, "items": items})


def encode_brush(pixels):
    bits = f"{4 * pixels.size:032b}{7:05b}" + f"{15:04b}" * 4
    for value, group in groupby(pixels.repeat(4).tolist()):
        bits += f"100{len(list(group)) - 1:016b}{value:08b}"
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


@register_writer("json", "min", "csv", "polygon", "brush", "rotated")
def write_label_studio(root, scenes, variant):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    x_scale, y_scale = 100 / WIDTH, 100 / HEIGHT

    def make_region(label, x, y, w, h):
        if variant == "polygon":
            return {
                "points": [[a * x_scale, b * y_scale] for a, b in make_triangle(x, y, w, h)],
                "polygonlabels": [label],
            }
        if variant == "brush":
            return {"rle": encode_brush(make_mask(x, y, w, h)), "brushlabels": [label]}
        x, w, h, degrees = (x + w, h, w, 90) if variant == "rotated" else (x, w, h, 0)
        geometry = {
            "x": x * x_scale,
            "y": y * y_scale,
            "width": w * x_scale,
            "height": h * y_scale,
            "rotation": degrees,
        }
        return geometry | {"rectanglelabels": [label]}

    tasks = []
    for index, scene in enumerate(scenes):
        save_file(root / f"my photo {index}.png", index)
        image, regions = f"/data/upload/2/0a1b2c3d-my%20photo%20{index}.png", [make_region(*item) for item in scene]
        if variant in ("min", "csv"):
            tasks.append({"image": image, "id": index, "label": [region | size for region in regions], "lead_time": 1})
        else:
            result = [
                {"id": f"r{position}", "from_name": "label", "value": region, **size}
                for position, region in enumerate(regions)
            ]
            tasks.append({"data": {"image": image}, "annotations": [{"result": result}, {"was_cancelled": True}]})
    if variant != "csv":
        return save_file(root / "project-2.json", tasks)
    with (root / "project-2.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows(
            [
                ("image", "label"),
                *((task["image"], json.dumps(task["label"]) if task["label"] else "") for task in tasks),
            ]
        )
    return root / "project-2.csv"


@register_writer("info", "masks")
def write_bop(root, scenes, variant):
    """BOP's classes are integers, so each label is written as its index in the sorted class names."""
    for index, scene in enumerate(scenes):
        directory = root / f"train_pbr/{index:06}"
        save_file(directory / "rgb/000007.png", index)
        save_file(directory / "depth/000007.png", make_mask(0, 0, 9, 9))
        save_file(
            directory / "scene_gt.json",
            {"7": [{"obj_id": get_class_names(scenes).index(label)} for label, *_ in [*scene, *scene[:1]]]},
        )
        visibilities = [{"bbox_visib": box, "visib_fract": 0.9} for _, *box in scene]
        visibilities += [{"bbox_visib": [-1] * 4, "visib_fract": 0}] * bool(scene)
        if variant == "info":
            save_file(directory / "scene_gt_info.json", {"7": visibilities})
        for position, (_, *box) in enumerate([*scene, ("", 0, 0, 0, 0)] if variant == "masks" else []):
            save_file(directory / f"mask_visib/000007_{position:06}.png", make_mask(*box))


@register_writer()
def write_unity(root, scenes, _):
    for index, scene in enumerate(scenes):
        values = [{"labelName": label, "origin": [x, y], "dimension": [w, h]} for label, x, y, w, h in scene]
        capture = {
            "filename": save_file(root / f"sequence.{index}/step0.camera.png", index).name,
            "dimension": [WIDTH, HEIGHT],
        }
        capture["annotations"] = [{"@type": "type.unity.com/unity.solo.BoundingBox2DAnnotation", "values": values}]
        save_file(root / f"sequence.{index}/step0.frame_data.json", {"captures": [capture]})


def save_prims(directory, stem, rows, paths=None):
    """`rows` are (labels, x, y, w, h, occlusion), and `stem` has a `{}` placeholder for the file type."""
    labels = sorted({label for label, *_ in rows})
    fields = [
        ("semanticId", "<u4"),
        *((name, "<i4") for name in ("x_min", "y_min", "x_max", "y_max")),
        ("occlusionRatio", "<f4"),
    ]
    array = np.array(
        [(labels.index(label), x, y, x + w, y + h, occlusion) for label, x, y, w, h, occlusion in rows], fields
    )
    save_file(Path(directory, stem.format("bounding_box_2d_tight") + ".npy"), array)
    save_file(
        Path(directory, stem.format("bounding_box_2d_tight_labels") + ".json"),
        {position: {"class": label} for position, label in enumerate(labels)},
    )
    if paths:
        save_file(Path(directory, stem.format("bounding_box_2d_tight_prim_paths") + ".json"), paths)


@register_writer("plain", "subdirectories", "timed", "camera", "nested")
def write_replicator(root, scenes, variant):
    for index, scene in enumerate(scenes):
        stem = {"timed": f"cam{index % 2}/{{}}_1_{index:04}", "camera": f"RenderProduct_{index}_{{}}_0000"}.get(
            variant, f"{{}}_{index:04}"
        )
        rows = [(*item, -1) for item in scene] + [(label, 0, 0, 95, 63, 0.97) for label, *_ in scene[:1]]
        if variant == "nested":
            rows = [row for label, *values in rows for row in (("group", *values), (f"group,{label}", *values))]
        save_file(root / ("rgb" if variant == "subdirectories" else "") / f"{stem.format('rgb')}.png", index)
        save_prims(root / ("bounding_box_2d_tight" if variant == "subdirectories" else ""), stem, rows)


@register_writer("roboflow", "labelimg")
def write_createml(root, scenes, variant):
    records = [
        {
            "image": save_file(root / f"{index}.png", index).name,
            "annotations": [
                {"label": label, "coordinates": {"x": x + w / 2, "y": y + h / 2, "width": w, "height": h}}
                for label, x, y, w, h in scene
            ],
        }
        for index, scene in enumerate(scenes)
    ]
    if variant == "roboflow":
        save_file(root / "_annotations.createml.json", records)
    for index, record in enumerate(records if variant == "labelimg" else []):
        save_file(root / f"{index}.json", [record | {"verified": True}])


@register_writer("directory", "file")
def write_keras_yolo(root, scenes, variant):
    names, lines = get_class_names(scenes), []
    for index, scene in enumerate(scenes):
        boxes = (f"{x},{y},{x + w},{y + h},{names.index(label)}" for label, x, y, w, h in scene)
        lines.append(" ".join([save_file(root / f"my photo {index}.png", index).name, *boxes]))
    save_file(root / "_classes.txt", "\n".join(names))
    file = save_file(root / "_annotations.txt", "\n".join(lines))
    return file if variant == "file" else None


def save_csv(path, rows):
    with Path(path).open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows(rows)


def save_json_lines(path, records):
    return save_file(path, "".join(f"{json.dumps(record)}\n" for record in records))


@register_writer("lists", "records", "csv")
def write_imagefolder(root, scenes, variant):
    def make_objects(scene):
        if variant == "records":
            return [{"bbox": box, "category": label} for label, *box in scene]
        return {"bbox": [box for _, *box in scene], "categories": [label for label, *_ in scene]}

    records = [
        {"file_name": f"batch_{index % 2}/{index}.png", "objects": make_objects(scene)}
        for index, scene in enumerate(scenes)
    ]
    for index, record in enumerate(records):
        save_file(root / record["file_name"], index)
    if variant == "csv":  # pandas writes Python literals
        save_csv(root / "metadata.csv", [records[0].keys(), *(record.values() for record in records)])
    else:
        save_json_lines(root / "metadata.jsonl", records)


@register_writer("tensorflow", "retinanet")
def write_roboflow_csv(root, scenes, variant):
    rows = [("filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax")] * (variant == "tensorflow")
    for index, scene in enumerate(scenes):
        name = save_file(root / f"{index}.png", index).name
        for label, *corners in [(label, x, y, x + w, y + h) for label, x, y, w, h in scene] or [[""] * 5]:
            rows.append((name, WIDTH, HEIGHT, label, *corners) if variant == "tensorflow" else (name, *corners, label))
    save_csv(root / "_annotations.csv", rows)


TABLE_LAYOUTS = {
    "quadrilateral": ("path,label,x1,y1,x2,y2,x3,y3,x4,y4", make_diamond),
    "rotated": ("path,label,cx,cy,w,h,angle_deg", lambda x, y, w, h: (x + w / 2, y + h / 2, h, w, 90)),
    "size": ("path,label,x,y,w,h", lambda x, y, w, h: (x, y, w, h)),
    "tensorflow": (
        "filename,class,width,height,xmin,ymin,xmax,ymax",
        lambda x, y, w, h: (WIDTH, HEIGHT, x, y, x + w, y + h),
    ),
    "roi": ("Path,ClassId,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2", lambda x, y, w, h: (x, y, x + w, y + h)),
    "zero": ("file,tag,x0,y0,x1,y1", lambda x, y, w, h: (x, y, x + w, y + h)),
    "sides": ("Foto,Klasse,Top (px),Left (px),Bottom (px),Right (px)", lambda x, y, w, h: (y, x, y + h, x + w)),
    "centre": ("image,category,x_center,y_center,width,height", lambda x, y, w, h: (x + w / 2, y + h / 2, w, h)),
    "prefixed": ("image_name,label_name,width,height,bbox_x,bbox_y,bbox_w,bbox_h", lambda *box: (WIDTH, HEIGHT, *box)),
    "normalised": (
        "path,label,cx,cy,w,h",
        lambda x, y, w, h: np.divide((x + w / 2, y + h / 2, w, h), (WIDTH, HEIGHT) * 2),
    ),
    "cell": ("path,label,bbox_xyxy", lambda x, y, w, h: [[x, y, x + w, y + h]]),
}


@register_writer(*TABLE_LAYOUTS)
def write_table(root, scenes, variant):
    header, cells = TABLE_LAYOUTS[variant]
    rows = [
        (save_file(root / f"{index}.png", index).name, label, *cells(*box))
        for index, scene in enumerate(scenes)
        for label, *box in scene
    ]
    with (root / "boxes.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([header.split(","), *rows])
    return root / "boxes.csv"
