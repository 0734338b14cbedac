import re
import runpy

import pytest
from helpers import ROOT, run_python, write_image

PAGES = sorted(
    [
        *ROOT.glob("*.md"),
        *(path for top in ("docs", "configs", "mmsan") for path in (ROOT / top).rglob("*.md")),
    ]
)


def read_prose(path):
    return re.sub(r"(?s)```.*?```", "", path.read_text(encoding="utf-8"))


def list_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", read_prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_api_reference_is_current(capsys):
    runpy.run_path(str(ROOT / "tools/generate_api_reference.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs/api.md").read_text(encoding="utf-8")


def test_extension_examples_train_together(tmp_path):
    """In a new interpreter, because the examples register their classes for good."""
    for index in range(3):
        write_image(tmp_path / f"data/{index}.png")
        (tmp_path / f"data/{index}.boxes").write_text("pear 10 20 50 60\nplum 60 10 90 40\n")
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/extending.md").read_text())
    program = """
backbone = dict(_delete_=True, type="PatchBackbone", channels=1)
options = {"model.backbone": backbone, "model.neck.out_channels": 8, "train_cfg.max_iters": 1}
options |= {"auto_scale_lr.enable": False}
result = mmsan.apis.train(
    "rfcn/rfcn_dinov2_voc", "data", "run", options=options, batch_size=1, image_size=64
)
detector = mmsan.load(result.checkpoint)
model = detector.model
print(detector.classes, model.backbone.conv.out_channels, model.roi_head.bbox_head.stride)
"""
    output = run_python("\n".join(["import mmsan.apis", *examples, program]), tmp_path)
    assert output.splitlines()[-1] == "('pear', 'plum') 16 8"
