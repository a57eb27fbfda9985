from fusewright.cli import options
from fusewright.cli.terminal import print_json, print_rows
from fusewright.rules import all_rules
from fusewright.tools.stages import read_rules


def rules(json: options.Json = False, rules: options.Rules = None) -> None:
    """List the rewrite rules, with those of installed packages."""
    descriptions = {rule.name: rule.description for rule in (*all_rules(), *read_rules(rules or ()))}
    print_json(descriptions) if json else print_rows(["rule", "what it does"], descriptions.items())
