"""Follows docs/plugins.md with pip, as a vendor would. It is slow, so only its lane runs it."""

import pytest

from tests.plugins.support import CODE_BLOCK, ROOT, Site


def script_of(page):
    """One shell script that runs each `sh` block, and writes each titled block to its file."""
    blocks = CODE_BLOCK.findall(page)
    assert 2 * len(blocks) == page.count("```")
    return "".join(
        text if language == "sh" else f"cat > {path} <<'END_OF_FILE'\n{text}END_OF_FILE\n"
        for language, path, text in blocks
        if language == "sh" or path  # the others are excerpts
    )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("guide"))
    site.environment |= {
        "PIP_TARGET": str(site.packages),
        "PIP_UPGRADE": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one inverted: isolation is off
    }
    site.run("bash", "-euxc", script_of((ROOT / "docs/plugins.md").read_text()), cwd=site.folder)
    return site


def test_the_guide_ends_with_a_native_kernel_in_use(site):
    (acme,) = [found for found in site.platforms()["platforms"] if found["name"] == "acme"]
    assert [op for op, supplier in acme["ops"].items() if supplier == "acme"] == ["norm"]


def test_the_generated_test_fails_once_the_kernel_is_wrong(site):
    project = site.folder / "manyrail-acme"
    kernel = project / "src/manyrail_acme/rms_norm.c"
    kernel.write_text(kernel.read_text().replace("squares / width", "squares / (width + 1)"))
    site.run("pip", "install", ".", cwd=project)
    with pytest.raises(AssertionError, match=r"--platform acme .*norm"):
        site.run("pytest", cwd=project)
