"""The Gradio panel. See docs/panel.md."""

from workbench.webui.hosting import Panel, panel

__all__ = ["Panel", "panel"]
