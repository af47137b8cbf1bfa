"""The one editable graph, which every stage after the rewrite shares."""
