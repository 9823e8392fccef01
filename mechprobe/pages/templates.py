"""The templates, styles and scripts in `assets/`, and the bundles of circuitsvis and Vega."""

from functools import cache
from importlib import metadata, resources
from pathlib import Path

import jinja2
import vl_convert
from markupsafe import Markup


def template(name: str) -> jinja2.Template:
    """A template that escapes every value. Its `inline`, `circuitsvis` and `vega` give code."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mechprobe.pages", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    code = {"inline": _inline, "circuitsvis": _circuitsvis, "vega": _vega}
    return environment.get_template(name, globals=code)


def _inline(name: str) -> Markup:
    return Markup(resources.files("mechprobe.pages").joinpath("assets", name).read_text("utf-8"))


@cache
def _vega() -> Markup:
    """Vega, Vega-Lite and Vega-Embed as one script, which vl-convert puts together offline."""
    code = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;", "6.1")
    code = code.replace("</script", "<\\/script")
    licence = metadata.distribution("vl-convert-python").read_text("licenses/LICENSE") or ""
    credit = "Vega, Vega-Lite and Vega-Embed (c) University of Washington Interactive Data Lab"
    return Markup(f"/* {credit}, BSD 3-Clause. Bundled by vl-convert:\n{licence}*/\n{code}")


def _circuitsvis() -> Markup:
    """The browser half of circuitsvis. Its Python half would contact outside hosts to show it."""
    package = metadata.distribution("circuitsvis")
    bundle = Path(str(package.locate_file("circuitsvis/dist/cdn/iife.js")))
    code = bundle.read_text(encoding="utf-8")
    code = code.split("//# sourceMappingURL=")[0].replace("</script", "<\\/script")
    licence = package.read_text("LICENSE.txt") or "MIT License"
    return Markup(f"/* circuitsvis {package.version}\n{licence}*/\n{code}")
