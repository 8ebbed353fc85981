"""Read COCO's JSON: a row for each class in each picture, or for each picture's captions."""

import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from workbench.errors import InputError
from workbench.sweep.datasets.pictures import uploaded_file


def is_coco(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("annotations"), list):
        return False
    images = value.get("images")
    return isinstance(images, list) and all(isinstance(image, dict) and "id" in image for image in images)


def coco_folder(path: Path, file_name: str, uploads: Path | None) -> Path:
    """Where the pictures are: beside the file, in images/, or as in COCO's own download."""
    split = path.stem.rpartition("_")[2]
    folders = [path.parent, path.parent / "images", path.absolute().parent.parent / split]
    for folder in folders:
        if uploaded_file(file_name, folder, uploads) if uploads else (folder / file_name).is_file():
            return folder
    raise InputError(f"{file_name} is not beside {path}: give the folder of its pictures as media_root=.")


def coco_entries(name: str, data: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any] | str]]:
    from pycocotools.coco import COCO

    coco = COCO()
    coco.dataset = data
    try:
        with redirect_stdout(io.StringIO()):  # it reports its progress
            coco.createIndex()
    except (KeyError, TypeError) as error:
        raise InputError(f"{name} is not in COCO's format: an entry lacks {error}. Add it.") from None
    if unknown := coco.imgToAnns.keys() - coco.imgs.keys():
        raise InputError(f"{name} annotates the image {unknown.pop()!r}, but does not list it: add it.")
    for image in coco.imgs.values():
        classes = defaultdict(list)
        for annotation in coco.imgToAnns[image["id"]]:
            classes[annotation.get("category_id")].append(annotation)
        for category, annotations in classes.items():
            place = f"{name}, image {image['id']}" + ("" if category is None else f", category {category}")
            try:
                yield place, _values(coco, image, category, annotations)
            except Exception as error:  # pycocotools raises plain exceptions
                yield place, f"its annotations are not in COCO's format ({error!r}): mend them."


def _values(coco: Any, image: dict[str, Any], category: Any, annotations: list[Any]) -> dict[str, Any]:
    from pycocotools import mask as masks

    values = {"file_name": image["file_name"], "image_id": image["id"]}
    if category is None:
        return values | {"answers": [annotation["caption"] for annotation in annotations]}
    # A crowd's box holds many objects, so it is no right answer. COCO's own scoring leaves it out too.
    sizes = [annotation["bbox"] for annotation in annotations if not annotation.get("iscrowd")]
    mask = None
    if parts := [coco.annToRLE(annotation) for annotation in annotations if annotation.get("segmentation")]:
        merged = masks.merge(parts)
        mask = {"size": [int(side) for side in merged["size"]], "counts": merged["counts"].decode()}
    return values | {
        "bbox": sizes or None,
        "category_id": category,
        "label": coco.cats[category]["name"],
        "mask": mask,
    }
