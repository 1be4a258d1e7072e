"""A hook for MkDocs. It adds the files outside docs/ that the manual links to.

The pages' links are written for the repository. On the site, docs/ and the root are one folder.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
_LINK_OUT_OF_DOCS = re.compile(r"\]\(\.\./([^)#]+)")
_LINK_INTO_EXAMPLES = re.compile(r"\]\((inventories/[^)#]+)")
# In a table, GitHub needs a backslash before a bar in code. MkDocs would show the backslash.
_CODE = re.compile(r"`[^`\n]+`")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    names = {"README.md", "CHANGELOG.md", "CONTRIBUTING.md"}
    names.update(_LINK_INTO_EXAMPLES.findall((ROOT / "README.md").read_text("utf-8")))
    for page in files.documentation_pages():
        names.update(_LINK_OUT_OF_DOCS.findall(page.content_string))
    for name in sorted(names):
        # A link to anything else is left for the strict build to report.
        if (ROOT / name).is_file():
            files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return _CODE.sub(
        lambda code: code[0].replace(r"\|", "|"),
        markdown.replace("](../", "](").replace("](docs/", "]("),
    )
