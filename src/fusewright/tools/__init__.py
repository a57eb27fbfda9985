"""Inspecting, comparing and timing models. These are the functions behind the commands."""

from fusewright.tools.benchmark import bench
from fusewright.tools.comparison import compare
from fusewright.tools.profiling import profile
from fusewright.tools.report import report_html, to_dot
from fusewright.tools.summary import summarise
from fusewright.tools.support import op_support
from fusewright.transforms.extract import extract
