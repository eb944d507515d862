# What a tuning can say. Each sentence has its line in zh.yaml.

cost: "Points: {points}, of which the preflight rules out {out}. At most {restarts} restarts."
counts: "Points: {points}. Ranked: {ranked}. Ruled out with no launch: {out}. Levels of load: {levels}."
best: "The best {figure} observed at {where} is with {name}."
no_winner: No winner was found that passed its checks and had a {figure} above zero.
audit_open: >-
  The best {figure} observed is with {name}. Its audit was not judged, so it is not known to be right,
  and no profile was written.
kernels_differ: >-
  The fast kernels were tried only with the profile's own settings, so some points ran without them.
  To see what a setting does by itself, compare the points with fast_kernels off.
own_is_best: That is the profile's own setting.
own_is_out: "The profile's own setting is not ranked: {fault}"
gain: It has {ours:.4g}, against {theirs:.4g} with the profile's own setting. {verdict}
confirmed: Fresh restarts confirmed the gain.
within_noise: Fresh restarts did not confirm a gain of 5% or more.
too_few: There were too few restarts to confirm a gain.
checked: It passed the gates, and needles at {lengths}.
checked_and_audited: It passed the gates and needles at {lengths}, and the audit found no fault.
not_ranked: "{name} is not ranked: {fault}"
written: "To use it: dsv4lab run {path}"
did_best: Of {count} combinations of settings under load, {name} did best in {figure}.
own_did_best: Of {count} combinations of settings under load, the profile's own did best in {figure}.
throughput: tokens a second
