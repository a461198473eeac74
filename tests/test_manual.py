"""The manual's links lead somewhere, the source that it names exists, and its examples run."""

import re
from pathlib import Path

import pytest

import embedserve
from embedserve.wire.addresses import DEFAULT_ADDRESS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Pages name source files from the root, or from inside a package.
SOURCE_ROOTS = [ROOT, ROOT / "embedserve", ROOT / "kernels/embedserve_kernels", ROOT / "deploy"]
SOURCE_FOLDERS = {path.name for root in SOURCE_ROOTS for path in root.iterdir() if path.is_dir()}
GENERATED = ("deploy/secrets", "loadtests/results")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def source(path):
    return next((root / path for root in SOURCE_ROOTS if (root / path).exists()), None)


@each_page
def test_links_and_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+\.md)", prose(PAGES[0])))
    assert linked == {f"docs/{page.name}" for page in PAGES[1:]}


@each_page
def test_source_paths_and_modules_exist(page):
    paths = [
        path
        for path in re.findall(r"`([\w.-]+/[\w./-]*)`", prose(page))
        if path.split("/")[0] in SOURCE_FOLDERS and not path.startswith(GENERATED)
    ]
    missing = [path for path in paths if not source(path)]
    for module in re.findall(r"python -m (loadtests[\w.]*\w)", page.read_text()):
        path = module.replace(".", "/")
        if not (source(f"{path}.py") or source(f"{path}/__main__.py")):
            missing.append(module)
    assert not missing


def test_names_in_the_tour_are_in_the_files_beside_them():
    pairs = re.findall(r"`([\w.]+)`\s+\(`([\w/]+\.py)`\)", prose(ROOT / "docs/code.md"))
    assert pairs
    for name, path in pairs:
        for part in name.split("."):
            definition = rf"^\s*(class |def |async def )?{part}\b ?[(:=]"
            assert re.search(definition, source(path).read_text(), re.M), (name, path)


@pytest.mark.parametrize("name", ["README.md", "docs/quickstart.md", "docs/api.md"])
def test_examples_print_what_their_comments_say(name, capsys):
    code = "".join(re.findall(r"^```python\n(.*?)^```", (ROOT / name).read_text(), re.M | re.S))
    assert code.count("Client(") == code.count(f'Client("{DEFAULT_ADDRESS}")')
    with embedserve.open() as client:
        exec(code.replace(f'Client("{DEFAULT_ADDRESS}")', "in_process"), {"in_process": client})
    printed = capsys.readouterr().out.splitlines()
    assert printed
    assert printed == re.findall(r"print\(.*\)  # (.*)", code)
