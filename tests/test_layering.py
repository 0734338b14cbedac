import re

from helpers import ROOT

LOWER_PACKAGES = "checkpoint compat config datasets deploy engine evaluation inference ops"
LOWER_PACKAGES += " structures utils visualization"
# The names of built-in configs and models, such as san/rfcn_r50_voc, are data and not code.
FAMILY_TERMS = re.compile(r"\bSAN|\bsan\b(?![/-])|\bsan_|(?i:discnn)|hard_negatives")


def test_packages_below_models_name_no_model_family():
    paths = [path for name in LOWER_PACKAGES.split() for path in ROOT.glob(f"mmsan/{name}/**/*.py")]
    assert len(paths) > 50
    violations = [
        f"{path.relative_to(ROOT)}:{number}: {line.strip()}"
        for path in paths
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
        if FAMILY_TERMS.search(line.replace("mmsan", ""))
    ]
    assert not violations, "\n".join(violations)
