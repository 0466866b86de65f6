import { useContext } from "preact/hooks";

import type { FilePart } from "../../src/index.ts";
import { ExternalLink } from "../markdown/Markdown.tsx";
import { Icon } from "../widgets/Icon.tsx";
import { SessionName, storedFileUrl } from "./Stored.tsx";

/** Only a file that is in the message or in the session is shown. One that lives elsewhere is a link. */
export function Attachment({ file }: { file: FilePart }) {
  const name = file.filename ?? file.mediaType;
  const stored = storedFileUrl(file.url, useContext(SessionName));
  const url = file.url.startsWith("data:") ? file.url : stored;
  const isPicture = stored
    ? /^image\/(gif|jpeg|png|webp)$/.test(file.mediaType)
    : url?.startsWith("data:image/");
  if (isPicture) return <img class="picture" src={url} alt={name} />;
  return (
    <span class="file">
      <Icon name="file" />
      {url ? (
        <a href={url} download={file.filename ?? ""} dir="auto">
          {name}
        </a>
      ) : (
        <ExternalLink href={file.url}>{name}</ExternalLink>
      )}
    </span>
  );
}
