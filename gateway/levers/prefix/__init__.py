"""The prefix lever: keep the start of the prompt the same, so that the backend's cache hits.

A backend reuses its work on a prompt only up to the first character that differs from an earlier
one. So the lever puts the tools in one order, and lifts the stable system text above what changes,
such as a clock or a user's details.

    request
      | sort the tools                                                    tool_order.py
      | does the system text match a known layout?                        splitter.py
      |   no:  find the clocks and ids, which need no learning            volatile.py
      |        compare it with the team's templates, to find the slots    templates.py, slots.py
      |        read its sentences and blocks                              outline.py, structure.py
      |        choose what is lifted, and what stays with the slots       lifting.py, references.py
      |        keep the result as a new layout                            layout.py
      |   yes: only read its values, which is the usual case              layout.py
      | send the last turn's text again, if it says the same              holding.py
      | mark the end of the stable text, and name the team's cache        markers.py
      | add the tail, after the system text or after the history          lever.py
      v
    backend --> say why its cache missed, if it did                       diagnosis.py

Off the request path, `background.py` shares templates among workers, and `keep_warm.py` refreshes
prefixes before the backend drops them.

These words have one meaning throughout:

    piece     one system message, or one text part of it. All pieces are read as one text.
    skeleton  the sentences that recur in all the prompts of one template, as hashes.
    slot      a gap in a skeleton, with what has been learned about its values.
    volatile  known to change without any learning: a clock, an id, or what the rule names.
    tail      the slots and what stays with them, which is sent after the stable text.
    layout    a prepared rewrite for all the prompts that differ only in their values.
    late      sent after the conversation's history, so that the history stays cached.
"""
