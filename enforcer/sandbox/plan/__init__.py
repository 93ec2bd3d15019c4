"""What a sandbox holds, worked out before anything starts, in the same way on every platform.

A *grant* opens a path with no decision. A *governed* tree has each access decided. A *layout* says which of those, if
either, holds at each path. A *plan* is the layout, the program and the environment of the agent and of each tool.
"""
