# The fingerprint's fixed texts. Each stops in the middle, and the model goes on. Two fingerprints
# are compared only where their texts are the same, so a changed text is lost to stored ones.
prose: >-
  The ferry to the outer islands runs twice a day in summer and once in winter, weather permitting.
  Most of its passengers are people who live there: a nurse on her weekly round, two teachers, and
  whoever has been to the mainland for a dentist or a spare part. The crossing takes fifty minutes.
  Visitors stand at the rail and photograph the cliffs, while the islanders sit below and drink tea.
  When the engine failed one evening in March, it was therefore the visitors who first noticed that
chinese: >-
  小镇的图书馆建在河边，每天早上八点开门。来得最早的总是几位老人，他们坐在靠窗的位置看报纸。到了下午，放学的孩子们会挤满二楼，管理员只好一遍又一遍地提醒他们
code: |-
  def merge_intervals(intervals):
      """Join the intervals that overlap, and return them in order."""
      merged = []
      for start, end in sorted(intervals):
          if merged and start <= merged[-1][1]:
              merged[-1][1] = max(merged[-1][1], end)
          else:
              merged.append([start, end])
      return merged


  def total_length(intervals):
      """How much of the line the intervals cover."""
      return sum(
sums: >-
  A tank holds 240 litres. One pipe fills it at 12 litres a minute, and a leak drains 4 litres a
  minute. Together they add 12 - 4 = 8 litres a minute, so the empty tank is full after 240 / 8 = 30
  minutes. A second tank holds 450 litres. Its pipe gives 20 litres a minute, and its leak drains 5.
  Together they add
