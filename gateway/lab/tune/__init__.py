"""The search behind `gateway tune`. Like an operator, it only edits the policy and reads trials.

`kinds` splits a team's traffic, and `candidates` lists the settings that may speed each kind up.
`search` gives each kind a rule with one trial at a time, and `verdicts` reads that trial. `rules`
writes the policy that the search's state calls for, so a search that was killed can always go on.

Each trial holds everything that its kind has kept so far, and its control is the untuned request.
So small losses cannot add up unseen, and the last trial is the one that stays to watch.
"""
