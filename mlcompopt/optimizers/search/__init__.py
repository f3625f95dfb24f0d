"""The search for the smallest binary of one program.

levers ─▶ proposals ─▶ real builds ─▶ candidates ─▶ one build that confirms them ─▶ the incumbent
(options, functions, registers)                                                         │
                                           best_policy/ ◀─ validation runs the check ◀──┘
"""
