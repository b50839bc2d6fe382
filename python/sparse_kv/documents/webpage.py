"""An HTML page as Markdown."""

import logging

from sparse_kv.documents.text import EXTRA, SUBSCRIPT, SUPERSCRIPT, NotText

logger = logging.getLogger("sparse_kv")


def page_text(name: str, markup: str) -> str:
    """Returns what a reader can see of a page. Without the extra it returns the markup, which loses nothing."""
    try:
        import html_to_markdown as library
    except ImportError:
        logger.warning("%s is read with its markup. Taking only the text needs %s", name, EXTRA)
        return markup
    options = library.ConversionOptions(
        sup_symbol=SUPERSCRIPT,
        sub_symbol=SUBSCRIPT,
        preserve_tags=["math"],  # as text, MathML would lose its roots and limits
        strip_tags=["a", "b", "em", "i", "strong"],  # their text stays
        inline_data_media="alt_text_only",
        hidden_content="reachable",  # such as the other tabs of a manual
        compact_tables=True,
        extract_metadata=False,
        preprocessing=library.PreprocessingOptions(enabled=False),  # which would drop forms and menus
    )
    result = library.convert(markup, options)
    cuts = (library.WarningKind.DEPTH_LIMIT_EXCEEDED, library.WarningKind.TRUNCATED_INPUT)
    if cut := next((warning.message for warning in result.warnings if warning.kind in cuts), None):
        raise NotText(f"{name} is HTML that cannot be read whole ({cut.rstrip('.')}); save it as text")
    return result.content or ""
