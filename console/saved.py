"""The page with its documents inside, as one file.

Before the page's script stand these elements, which a live page lacks:

    <script type="text/plain" id="shard-0">BASE64</script>
    <script type="application/json" id="saved">{"firsts": ["incident/1", "job/7"], "left_out": ""}</script>

A shard is a gzipped JSON object from paths to documents. Ids are encoded as `encodeURIComponent` does it.
`firsts` has the least path of each shard, in ascending order, so a path can only be in the last shard whose
first is not greater. `left_out` is a sentence for the reader, where some documents found no room.
"""
