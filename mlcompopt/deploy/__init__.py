"""Getting a policy into a build: the `mlcompopt-cc` launcher, and the exports.

This file imports nothing, since the launcher pays for every import on every compile.
"""
