"""Pictures of a model: a self-contained HTML page, a DOT file, and what notebooks show."""

from fusewright.tools.report.page import notebook_html, report_html, to_dot
