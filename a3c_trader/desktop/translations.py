"""Translation of the GUI's widgets, which are constructed with English text."""

from PySide6.QtWidgets import QAbstractButton, QComboBox, QLabel, QLineEdit, QTabWidget, QWidget

from a3c_trader.translations import translate

LANGUAGE_NAMES = {"en": "English", "ko": "한국어"}


def translate_widgets(window: QWidget, language: str) -> None:
    """Translate the buttons, labels, placeholders and tab titles of `window` into `language`.

    The first call stores each English text in a dynamic property of its widget, and later calls
    use that as the message id.
    """

    def translate_text(widget: QWidget, text: str, property_name: str = "message_id") -> str:
        if widget.property(property_name) is None:
            widget.setProperty(property_name, text)
        return translate(widget.property(property_name), language)

    text_widgets: list[QLabel | QAbstractButton] = [*window.findChildren(QAbstractButton)]
    # A label without text may display a pixmap, which setText would clear.
    text_widgets += [label for label in window.findChildren(QLabel) if label.text()]
    for widget in text_widgets:
        widget.setText(translate_text(widget, widget.text()))
    fields: list[QLineEdit | QComboBox] = [*window.findChildren(QLineEdit)]
    fields += window.findChildren(QComboBox)
    for field in fields:
        field.setPlaceholderText(translate_text(field, field.placeholderText()))
    for tabs in window.findChildren(QTabWidget):
        for index in range(tabs.count()):
            tabs.setTabText(index, translate_text(tabs, tabs.tabText(index), f"message_id_{index}"))
