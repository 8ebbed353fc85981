"""Drag on a <wb-region> element, as a user does."""


def screen_points(picker, line):
    """Where the two ends of (x1, y1, x2, y2), in pixels of the original picture, are in the window."""
    picker.scroll_into_view_if_needed()
    shown, (width, height) = picker.bounding_box(), map(int, picker.get_attribute("size").split(","))
    return [
        {"x": shown["x"] + x / width * shown["width"], "y": shown["y"] + y / height * shown["height"]}
        for x, y in (line[:2], line[2:])
    ]


def drag(picker, line):
    """With the mouse. Returns the region that the element then holds."""
    mouse, (start, end) = picker.page.mouse, screen_points(picker, line)
    mouse.move(**start)
    mouse.down()
    mouse.move(**end, steps=3)
    mouse.up()
    return tuple(picker.evaluate("picker => picker.value"))
