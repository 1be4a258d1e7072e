"""A contract for import-linter. Its own can only list what is forbidden."""

import sys

from importlinter import Contract, ContractCheck, fields, output

# In the standard library, but not yet in Python 3.9's.
TOO_NEW = {"tomllib"}


class StandardLibrary(Contract):
    packages = fields.ListField(fields.StringField())
    except_in = fields.StringField()
    allowed = fields.ListField(fields.StringField())

    def check(self, graph, verbose):
        own = set(self.packages).union(*map(graph.find_descendants, self.packages))
        allowed = own | (sys.stdlib_module_names - TOO_NEW)
        found = [
            f"{module} -> {imported}"
            for module in sorted(own - graph.find_descendants(self.except_in))
            for imported in sorted(graph.find_modules_directly_imported_by(module) - allowed)
        ]
        found = [line for line in found if line not in self.allowed]
        return ContractCheck(kept=not found, metadata={"imports": found})

    def render_broken_contract(self, check):
        for line in check.metadata["imports"]:
            output.print_error(line)
