"""A server's life. Start with lifecycle.py, and with launcher/ for the three ways to have one.

fitting, continuing                    the profile and the run that a notebook opens
identity, pinning, surroundings        what names a server, and ties a run to it
provenance, snapshot                   where a run's figures came from
starting, launch, registry, failures   starting a server, keeping it, and losing it
engines, weights/, patching/           what a server is made of
preflight/, environment, machine/      what can be known before a start
"""
