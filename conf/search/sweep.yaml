name: sweep  # what -m alone does: every combination runs to its end
