"""Streaming access to the XML parts of a workbook."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers.expat import ParserCreate
from zipfile import ZipFile

CHUNK_BYTES = 1 << 16


def iterate_elements(archive: ZipFile, member: str, *names: str) -> Iterator[Element]:
    """Yield each element of `member` whose local name is in `names`, when it ends. It is cleared afterwards.

    Tags have no namespace prefix. A DTD raises ValueError, so that no entity is expanded.
    """
    builder = TreeBuilder()
    completed: list[Element] = []

    def end_element(name: str) -> None:
        element = builder.end(name)
        if element.tag in names:
            completed.append(element)

    def reject_doctype(*_declaration: object) -> None:
        raise ValueError(f"{member} has a DTD")

    parser = ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = lambda name, attributes: builder.start(name.rpartition(":")[2], attributes)
    parser.EndElementHandler = end_element
    parser.CharacterDataHandler = builder.data
    parser.StartDoctypeDeclHandler = reject_doctype
    with archive.open(member) as file:
        is_final = False
        while not is_final:
            chunk = file.read(CHUNK_BYTES)
            is_final = not chunk
            parser.Parse(chunk, is_final)
            for element in completed:
                yield element
                element.clear()
            completed.clear()
