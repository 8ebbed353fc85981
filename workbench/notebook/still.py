"""The picture that stands for a widget wherever its kernel is gone."""

from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

# JupyterLab prefers a bundle's widget even when that no longer exists, and prints an error in its place.
# So a spare copy follows the bundle. It shows only there, and only while the output above has no content.
_SPARE = """<div class="wb-spare" style="display:none" hidden><style>
.jp-OutputArea-child:not(:has(.wb-live, .wb)):has(+ * .wb-spare),
.jp-OutputArea-child:has(.wb-live, .wb) + .jp-OutputArea-child:has(.wb-spare) {{ display: none; }}
.jp-OutputArea-child:not(:has(.wb-live, .wb)) + * .wb-spare {{ display: block !important; }}
</style>{}</div>"""


class Still:
    """For a widget whose live view has the class wb-live."""

    def _still(self) -> str:
        raise NotImplementedError

    def _repr_mimebundle_(self, **options: Any) -> Any:
        bundle = super()._repr_mimebundle_(**options)  # type: ignore[misc]
        data = bundle[0] if isinstance(bundle, tuple) else bundle or {}
        return {**data, "text/plain": repr(self), "text/html": self._still()}

    def _ipython_display_(self) -> None:
        if not hasattr(get_ipython(), "kernel"):
            raise NotImplementedError  # IPython then uses the bundle
        bundle = self._repr_mimebundle_()
        display(bundle, raw=True)
        display({"text/html": _SPARE.format(bundle["text/html"]), "text/plain": ""}, raw=True)
