"""The files of one role, and the expressions that give a task their text.

Whatever may hold a user's text is such a file, which Ansible copies or looks up but never
templates.
"""

import hashlib
import itertools
import re

from hpcdeploy.remote import packer


class RoleFiles:
    def __init__(self, of_tree: dict[str, str]) -> None:
        """`of_tree` has the files that all roles of a tree share, by their names. It adds to them."""
        self._of_tree = of_tree
        # By their paths in the role.
        self.contents: dict[str, bytes] = {}
        # Those that only their owner may read.
        self.private: set[str] = set()

    def add(self, label: str, content: bytes, private: bool = False) -> str:
        """Gives the name that tasks find it by."""
        name = stem = re.sub(r"[^A-Za-z0-9.]+", "-", label)[-60:].strip("-.")
        for number in itertools.count(2):
            if f"files/{name}" not in self.contents:
                break
            name = f"{number}-{stem}"
        self.contents[f"files/{name}"] = content
        if private:
            self.private.add(f"files/{name}")
        return name

    def text(self, label: str, text: str) -> str:
        """An expression that gives the text back."""
        if program := self._program(label, text):
            return program
        name = self.add(label, text.rstrip("\n").encode() + b"\n")
        return f"{{{{ lookup('ansible.builtin.file', '{name}') }}}}"

    def shared_text(self, label: str, text: str) -> str:
        """The same for a text which may be large, and which other roles may have too."""
        name = f"{label}-{hashlib.sha256(text.encode()).hexdigest()[:12]}.txt"
        self._of_tree[name] = text
        # Without `string`, an older Ansible would take JSON for a list.
        return f"{{{{ lookup('ansible.builtin.file', '{name}') | string }}}}"

    def program(self, label: str, content: bytes) -> str | None:
        """An expression that gives the content back, if that holds modules of the agent."""
        return self._program(label, content.decode()) if packer.is_packed(content) else None

    def _program(self, label: str, text: str) -> str | None:
        if not (program := packer.unpack(text)):
            return None
        files = {f"{name.replace('.', '/')}.py": source for name, source in program.modules.items()}
        # A rollback may run the programs of two releases.
        if any(self._of_tree.setdefault(name, source) != source for name, source in files.items()):
            return None
        before = self.add(f"{label}.start.txt", program.before.encode())
        after = self.add(f"{label}.end.txt", program.after.encode())
        names = "".join(f"  '{name}',\n" for name in files)
        return (
            f"{{{{ lookup('ansible.builtin.file', '{before}', rstrip=false)\n"
            f"~ (query('ansible.builtin.file',\n{names}  rstrip=false) | to_json)\n"
            f"~ lookup('ansible.builtin.file', '{after}', rstrip=false) }}}}"
        )
